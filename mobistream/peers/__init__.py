"""Running sessions: which peer, which candidates, and when to dial."""
