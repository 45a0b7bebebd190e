//! Chat histories that clients send, and the prompts that they become.
