//! The whole path from a reference to a file, against a mock hub on loopback.

mod download;
mod import;
mod interrupted;
mod mock;
