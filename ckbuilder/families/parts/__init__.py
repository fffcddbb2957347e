"""What families share: each kernel's configurations, cost and launch."""
