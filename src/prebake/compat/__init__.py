"""Drop-ins for other tools' functions and files."""
