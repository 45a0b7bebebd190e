//! From messages to events.
