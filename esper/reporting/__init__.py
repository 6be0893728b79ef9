"""What a run shows: metric definitions, findings and the HTML report. None of it needs torch."""
