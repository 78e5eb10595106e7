"""Commands that estimate, measure and check: plan, scale and doctor."""
