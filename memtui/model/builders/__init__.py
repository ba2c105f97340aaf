"""What readers use to build a profile. Nothing above the readers needs these."""
