"""What tests are built from: models, in-process engines, and real servers."""
