"""What hears of a run as it goes on."""
