"""What every layer uses: errors, files, random streams, records and the types of the growth settings."""
