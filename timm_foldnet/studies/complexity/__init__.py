"""How accuracy falls as classes are added, and what capacity buys back."""
