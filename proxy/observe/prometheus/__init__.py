"""The series of `/metrics`, under kvrelay's names and under vLLM's."""
