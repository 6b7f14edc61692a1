"""What the user asks for, parsed and checked."""
