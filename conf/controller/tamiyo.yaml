# A new policy, trained by this run.
{}
