"""Published low-rank methods that several problems share."""
