//! The whole path from a reference to a file, against a mock hub on loopback.

mod caches;
mod download;
mod headers;
mod import;
mod import_decoders;
mod import_encoders;
mod interrupted;
mod mock;
mod ranges;
