"""What the learners are compared with."""
