"""The parts of `WdcpCheckpoint`. All that reaches into Lightning's private names is here."""
