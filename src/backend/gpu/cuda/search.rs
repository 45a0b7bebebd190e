//! Where toolkits, conda and pip put NVRTC.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::OLDEST_MAJOR;
use crate::os::{self, System, entries_starting_with, home_folder, path_variable};

const LINUX_LIBRARY: &str = "libnvrtc.so";
/// The version follows, as in `nvrtc64_120_0.dll` for all of CUDA 12.
const WINDOWS_LIBRARY: &str = "nvrtc64_";

pub fn install_remedy() -> String {
    let file = if System::current() == System::Windows { "nvrtc64_120_0.dll" } else { LINUX_LIBRARY };
    format!(
        "install it with `pip install nvidia-cuda-nvrtc-cu12` or with the CUDA toolkit, and if it is still not \
         found, set PREHEAT_NVRTC to the path of {file}"
    )
}

/// How the name begins of the library that NVRTC loads by name.
pub fn builtins() -> &'static [&'static str] {
    match System::current() {
        System::Windows => &["nvrtc-builtins64_"],
        System::Linux | System::Wsl => &["libnvrtc-builtins.so"],
    }
}

/// Every library that may be an NVRTC for a driver of CUDA `driver_major`, in the order of preference. Some are bare
/// names, for the loader to look up.
pub fn candidates(driver_major: i32) -> Vec<PathBuf> {
    // An archive of preheat has one beside the program.
    let mut paths = os::own_folder().map_or(Vec::new(), |folder| libraries_in(&folder));
    paths.extend(active_prefixes().iter().flat_map(|prefix| libraries_under(prefix)));
    if System::current() == System::Windows {
        paths.extend(os::program_folders().iter().flat_map(|folder| libraries_in(folder)));
    } else {
        let majors = (OLDEST_MAJOR..=driver_major).rev();
        paths.extend(majors.map(|major| PathBuf::from(format!("{LINUX_LIBRARY}.{major}"))));
    }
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
    match System::current() {
        System::Windows => {
            prefixes.extend(os::versions_in_program_files(r"NVIDIA GPU Computing Toolkit\CUDA"))
        }
        System::Linux | System::Wsl => prefixes.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from)),
    }
    prefixes.extend(System::current().python_prefixes());
    prefixes
}

/// Python's virtual environments that are not activated: one that holds this program, those on `PATH`, and those in
/// the home folder, where virtualenvwrapper and others also keep them.
fn inactive_environments() -> Vec<PathBuf> {
    let program_folders = os::program_folders();
    let prefixes = program_folders.iter().filter_map(|folder| folder.parent());
    let mut environments: Vec<_> =
        prefixes.filter(|prefix| is_environment(prefix)).map(PathBuf::from).collect();
    environments.extend(System::current().tool_environments());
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
    let system = System::current();
    let mut folders = system.library_folders(prefix);
    for packages in system.package_folders(prefix) {
        for wheel in ["cuda_nvrtc", "cu13"] {
            folders.extend(system.library_folders(&packages.join("nvidia").join(wheel)));
        }
    }
    folders.iter().flat_map(|folder| libraries_in(folder)).collect()
}

/// The copies of NVRTC in one folder.
pub fn libraries_in(folder: &Path) -> Vec<PathBuf> {
    let system = System::current();
    system.libraries_in(folder, if system == System::Windows { WINDOWS_LIBRARY } else { LINUX_LIBRARY })
}
