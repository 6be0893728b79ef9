"""Sites, blueprints and blends: what a seed is, and how it joins a host."""
