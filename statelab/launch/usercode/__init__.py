"""Running a user's files: apart from other projects', and only where they are trusted."""
