"""The training-loop hook. It works on arrays; torch is imported only if the state has any."""
