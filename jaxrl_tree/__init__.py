"""Online reinforcement learning that copes with change: behaviour trees, DHP and context discerners."""
