//! Where each system keeps shared libraries, and those that Python's packages bring.
//!
//! The working directory may be a download, whose code must not run just because the user has started preheat there.
//! So nothing here leads to it unasked.

use std::path::{Path, PathBuf};

use super::{System, home_folder, path_variable};

/// The entries of `folder` whose names begin with `start` in any letter case, in the order of their names.
pub fn entries_starting_with(folder: &Path, start: &str) -> Vec<PathBuf> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    let start = start.to_lowercase();
    let matches = |name: &str| name.to_lowercase().starts_with(&start);
    let matching = entries.flatten().filter(|entry| matches(&entry.file_name().to_string_lossy()));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The folder of this program. If it was started through a link, that is the folder of the link's target.
pub fn own_folder() -> Option<PathBuf> {
    std::env::current_exe().ok()?.parent().map(PathBuf::from)
}

/// The folder of this program, and then those on `PATH` that do not depend on the working directory.
pub fn program_folders() -> Vec<PathBuf> {
    let mut folders = Vec::from_iter(own_folder());
    if let Some(path) = std::env::var_os("PATH") {
        folders.extend(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
    }
    folders
}

/// The versions of a product that Windows has under `Program Files`, with the last name first.
pub fn versions_in_program_files(product_folder: &str) -> Vec<PathBuf> {
    let mut versions = entries_under_variable("ProgramFiles", product_folder, "");
    versions.reverse();
    versions
}

fn entries_under_variable(variable: &str, folder: &str, start: &str) -> Vec<PathBuf> {
    path_variable(variable).map_or(Vec::new(), |root| entries_starting_with(&root.join(folder), start))
}

impl System {
    /// The shared libraries in `folder` whose names begin with `start`, in the order of their names.
    pub fn libraries_in(self, folder: &Path, start: &str) -> Vec<PathBuf> {
        let mut paths = entries_starting_with(folder, start);
        if self == Self::Windows {
            // This leaves out import libraries, backups, and variants such as `name.alt.dll`.
            paths.retain(|path| {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                name.split_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("dll"))
            });
        }
        paths
    }

    /// The folders in which a toolkit, a conda environment or a Python package under `prefix` has its libraries.
    pub fn library_folders(self, prefix: &Path) -> Vec<PathBuf> {
        let folders: &[&str] = match self {
            Self::Linux | Self::Wsl => &["lib64", "lib"],
            Self::Windows => &["bin", r"bin\x64", r"bin\x86_64", r"Library\bin", r"Library\bin\x64"],
        };
        folders.iter().map(|folder| prefix.join(folder)).collect()
    }

    /// The folders into which pip installs packages for the Python under `prefix`.
    pub fn package_folders(self, prefix: &Path) -> Vec<PathBuf> {
        if self == Self::Windows {
            // The second is that of `pip install --user`.
            return vec![prefix.join(r"Lib\site-packages"), prefix.join("site-packages")];
        }
        let pythons = entries_starting_with(&prefix.join("lib"), "python3");
        pythons
            .iter()
            .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
            .collect()
    }

    /// The prefixes under which pip installs outside a virtual environment, the user's own first.
    pub fn python_prefixes(self) -> Vec<PathBuf> {
        if self != Self::Windows {
            let user = home_folder().map(|home| home.join(".local"));
            return user.into_iter().chain(["/usr/local".into()]).collect();
        }
        let mut prefixes = entries_under_variable("APPDATA", "Python", "Python3");
        // Python's installer, its install manager and the Microsoft Store each have a place of their own.
        prefixes.extend(entries_under_variable("LOCALAPPDATA", r"Programs\Python", "Python3"));
        prefixes.extend(entries_under_variable("LOCALAPPDATA", "Python", "pythoncore-3"));
        for package in entries_under_variable("LOCALAPPDATA", "Packages", "PythonSoftwareFoundation.") {
            prefixes.extend(entries_starting_with(&package.join(r"LocalCache\local-packages"), "Python3"));
        }
        prefixes.extend(entries_under_variable("ProgramFiles", "", "Python3"));
        prefixes
    }

    /// Where `uv tool install` and pipx may have made preheat's own environment. On Windows they put a copy of the
    /// program on `PATH`. Elsewhere they put a link there, which leads to the environment.
    pub fn tool_environments(self) -> Vec<PathBuf> {
        if self != Self::Windows {
            return Vec::new();
        }
        let places = [
            ("UV_TOOL_DIR", ""),
            ("APPDATA", r"uv\tools"),
            ("APPDATA", r"uv\data\tools"),
            ("PIPX_HOME", "venvs"),
            ("USERPROFILE", r"pipx\venvs"),
            ("USERPROFILE", r".local\pipx\venvs"),
            ("LOCALAPPDATA", r"pipx\pipx\venvs"),
        ];
        let environment = |(variable, folder)| Some(path_variable(variable)?.join(folder).join("preheat"));
        places.into_iter().filter_map(environment).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_libraries_are_plain_dlls_in_any_letter_case() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["rtc_1.alt.dll", "RTC_2.DLL", "rtc_1.dll", "rtc_1.dll.bak", "rtc_1.lib", "other.dll"] {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let found = System::Windows.libraries_in(folder.path(), "rtc_");
        assert_eq!(found, ["RTC_2.DLL", "rtc_1.dll"].map(|name| folder.path().join(name)));
    }

    #[test]
    fn the_parent_of_a_bare_name_is_not_the_working_directory() {
        assert_eq!(entries_starting_with(Path::new("name").parent().unwrap(), ""), [] as [PathBuf; 0]);
    }
}
