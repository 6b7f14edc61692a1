"""Low-rank updates of a frozen network, their losses, and the steps that fit them."""
