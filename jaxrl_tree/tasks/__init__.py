"""Problems to learn."""
