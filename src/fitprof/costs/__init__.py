"""What each operator costs. Only `registry` needs torch."""
