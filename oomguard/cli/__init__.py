"""The commands `oomguard run` and `oomguard check`, which guard a script that has not been edited."""
