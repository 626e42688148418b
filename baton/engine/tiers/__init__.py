"""The tiers below the pool: host memory and storage. Their bytes move on threads."""
