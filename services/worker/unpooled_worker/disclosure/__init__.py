"""The policy, and the release step, which alone makes a figure exact, rounded or withheld."""
