//! Where toolkits, conda and pip put NVRTC.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::OLDEST_MAJOR;
use crate::backend::gpu::cpp::entries_starting_with;
use crate::os::{home_folder, path_variable};

pub const LIBRARY: &str = "libnvrtc.so";
pub const INSTALL_REMEDY: &str = "install it with `pip install nvidia-cuda-nvrtc-cu12` or with the CUDA toolkit, \
    and if it is still not found, set PREHEAT_NVRTC to the path of libnvrtc.so";

/// Every library that may be an NVRTC for a driver of CUDA `driver_major`, in the order of preference. Some are bare
/// names, for the loader to look up.
pub fn candidates(driver_major: i32) -> Vec<PathBuf> {
    let mut paths: Vec<_> = active_prefixes().iter().flat_map(|prefix| libraries_under(prefix)).collect();
    paths
        .extend((OLDEST_MAJOR..=driver_major).rev().map(|major| PathBuf::from(format!("{LIBRARY}.{major}"))));
    paths.extend(inactive_environments().iter().flat_map(|prefix| libraries_under(prefix)));
    // A toolkit has several links to one file.
    let mut seen = BTreeSet::new();
    paths.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
    paths
}

/// An NVRTC in a virtual environment in the working directory.
///
/// It is only ever pointed out, and not loaded: that directory may be a download, whose code must not run just because
/// the user has started preheat there.
pub fn in_working_directory() -> Option<PathBuf> {
    environments_in(Path::new(".")).iter().flat_map(|prefix| libraries_under(prefix)).next()
}

/// The installations that the environment names, and the usual ones of the user and the system.
fn active_prefixes() -> Vec<PathBuf> {
    let variables = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
    let mut prefixes: Vec<_> = variables.into_iter().filter_map(path_variable).collect();
    prefixes.extend(home_folder().map(|home| home.join(".local")));
    prefixes.extend(["/usr/local/cuda", "/opt/cuda", "/usr/local"].map(PathBuf::from));
    prefixes
}

/// Python's virtual environments that are not activated: one that holds this program, those on `PATH`, and those in
/// the home folder, where virtualenvwrapper and others also keep them.
fn inactive_environments() -> Vec<PathBuf> {
    let mut program_folders = Vec::new();
    if let Ok(program) = std::env::current_exe() {
        program_folders.extend(program.parent().map(PathBuf::from));
    }
    if let Some(path) = std::env::var_os("PATH") {
        program_folders.extend(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
    }
    let prefixes = program_folders.iter().filter_map(|folder| folder.parent());
    let mut environments: Vec<_> =
        prefixes.filter(|prefix| is_environment(prefix)).map(PathBuf::from).collect();
    if let Some(home) = home_folder() {
        environments.extend(environments_in(&home));
        for collection in [".virtualenvs", ".venvs", "venvs"] {
            environments.extend(entries_starting_with(&home.join(collection), ""));
        }
    }
    environments
}

/// Where a folder has its virtual environment, if that has one of the usual names.
fn environments_in(folder: &Path) -> [PathBuf; 3] {
    [".venv", "venv", "env"].map(|name| folder.join(name))
}

fn is_environment(prefix: &Path) -> bool {
    prefix.join("pyvenv.cfg").is_file()
}

/// The copies of NVRTC in an installation: its own, and those of pip's wheels for CUDA 12 and 13.
fn libraries_under(prefix: &Path) -> Vec<PathBuf> {
    let mut folders = vec![prefix.join("lib64"), prefix.join("lib")];
    for python in entries_starting_with(&prefix.join("lib"), "python3") {
        for packages in ["site-packages", "dist-packages"] {
            let nvidia = python.join(packages).join("nvidia");
            folders.extend(["cuda_nvrtc", "cu13"].map(|wheel| nvidia.join(wheel).join("lib")));
        }
    }
    folders.iter().flat_map(|folder| entries_starting_with(folder, LIBRARY)).collect()
}
