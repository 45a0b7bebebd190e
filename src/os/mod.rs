//! The operating system: all system calls, and all that is known of one system's files and conventions.
//!
//! The files beside this one hold what is the same on every system. Each system has a folder that provides the
//! items listed below, which are named for what they do. The rest of preheat uses only those names.

mod alignment;
mod buffer;
mod environment;
#[cfg(feature = "cli")]
mod interrupt;
mod libraries;
mod machine;
mod pages;
mod reads;
mod wddm;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
use linux as system;
#[cfg(windows)]
mod windows;
#[cfg(windows)]
use windows as system;
#[cfg(not(any(target_os = "linux", all(windows, target_pointer_width = "64"))))]
compile_error!("preheat runs only on Linux and on 64-bit Windows");

use std::path::PathBuf;

pub use alignment::{align_inward, align_outward};
pub use buffer::{Allocation, IoBuffer, SplitBuffer};
pub use environment::{System, is_on_windows_drive};
#[cfg(feature = "cli")]
pub use interrupt::catch_interrupts;
pub use libraries::{entries_starting_with, own_folder, program_folders, versions_in_program_files};
pub use machine::{Machine, Node};
pub use pages::{lock_in_memory, touch_pages};
pub use reads::{FinishedRead, PositionalIo};
pub use system::async_reads::{
    ASYNC_READS_HINT, ASYNC_READS_NAME, AsyncReads, try_async_reads, was_cancelled,
};
pub use system::files::{
    FileId, UnnamedFile, WriteWatch, config_folders, create_private_folder, free_disk_bytes, home_folder,
    is_file_name, is_special_file, last_change, new_file_permissions, not_found_error, open_for_direct_reads,
    path_from_bytes, path_to_bytes, private_file_options, replace_file, set_direct_io, symlink_file,
    user_cache_folder, volume_id,
};
pub use system::gpu::load_library;
pub use system::mapping::{AnonymousMemory, MappedFile};
pub use system::page_cache::{
    CAN_DROP_PAGE_CACHE, PAGE_CACHE_SECRECY, bytes_stored_in_memory, can_see_page_cache, disable_read_ahead,
    drop_from_page_cache, is_in_page_cache, is_marked_by_another, mark_in_use, start_read_ahead,
};
pub use system::pages::{
    advise_huge_pages, free_pages, huge_page_bytes, is_in_memory, is_in_page_table, move_to_node, page_bytes,
    prefer_node, unlock_memory,
};
pub use system::pci::gpu_vendor_ids;
pub use system::process::{
    ADDRESS_SPACE_HINT, ADDRESS_SPACE_LIMIT_NAME, COUNTS_DISK_READS, FILE_LIMIT_HINT, LOCK_LIMIT_HINT,
    address_space_left_bytes, bytes_read_from_disk, has_waiting_input, is_file_limit, lockable_bytes,
    pin_current_thread, prepare_process, request_amx, resident_bytes, return_freed_memory,
    seconds_since_process_start, spare_files, spread_current_thread, with_main_stack,
};
#[cfg(feature = "server")]
pub use system::server::{StopSignals, set_send_timeout};
#[cfg(all(test, feature = "hub"))]
pub use system::subprocess::exceeded_file_size_limit;
pub use system::subprocess::{exceeded_time_limit, is_subprocess, limit_own_resources, subprocess_command};
pub use wddm::{Budgets, Luid, gpu_budgets};

/// The path in an environment variable, unless the variable is unset or empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
