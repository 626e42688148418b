"""The ops in plain torch: the definition that the other back ends are tested against."""
