"""What fills a cache: extracting, tuning a backbone first, and importing."""
