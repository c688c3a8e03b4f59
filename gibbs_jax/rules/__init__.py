"""The methods that a plan is made of, each with the proof of when it applies."""
