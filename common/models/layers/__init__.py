"""The parts of a decoder. Each is data that declares its tensors and computes with `Operations`."""
