"""What to do about a finding: locate a crash, write a reproducer, find a fix."""
