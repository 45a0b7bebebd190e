//! Finds and calls NVRTC, NVIDIA's run-time compiler. It needs no driver and no toolkit.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Error, Result, fail};
use crate::storage::path_variable;

const REMEDY: &str = "install it with `pip install nvidia-cuda-nvrtc-cu12` or with the CUDA toolkit, and if it \
    is still not found, set PREHEAT_NVRTC to the path of libnvrtc.so";
const LIBRARY: &str = "libnvrtc.so";
const BUILTINS: &str = "libnvrtc-builtins.so";
const OLDEST_MAJOR: i32 = 12;
/// How much of the compiler's log goes into a message.
const LOG_LINES: usize = 8;

type Program = *mut c_void;
type Strings = *const *const c_char;

pub struct Nvrtc {
    library: Library,
    /// NVRTC asks for it by name, which finds it outside the loader's path only if it is loaded already.
    _builtins: Option<Library>,
    pub path: PathBuf,
    pub version: (i32, i32),
}

/// The entries of `folder` whose names begin so, in order.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = all
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// Where toolkits, conda and pip put it.
fn usual_folders() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(path_variable)
        .collect();
    prefixes.extend(path_variable("HOME").map(|home| home.join(".local")));
    prefixes.extend(["/usr/local/cuda", "/opt/cuda", "/usr/local"].map(PathBuf::from));
    let mut folders = Vec::new();
    for prefix in prefixes {
        folders.extend([prefix.join("lib64"), prefix.join("lib")]);
        for python in entries(&prefix.join("lib"), "python3") {
            for packages in ["site-packages", "dist-packages"] {
                folders.extend(
                    ["cuda_nvrtc", "cu13"]
                        .map(|wheel| python.join(packages).join("nvidia").join(wheel).join("lib")),
                );
            }
        }
    }
    folders
}

impl Nvrtc {
    /// The one that `PREHEAT_NVRTC` names, or else the first whose output a driver for CUDA `newest_major` loads.
    pub fn find(newest_major: i32) -> Result<Self> {
        if let Some(path) = path_variable("PREHEAT_NVRTC") {
            let file = entries(&path, LIBRARY).into_iter().next().unwrap_or(path);
            return Self::open(&file).map_err(|error| Error::Gpu(format!("PREHEAT_NVRTC: {error}")));
        }
        let by_name =
            (OLDEST_MAJOR..=newest_major).rev().map(|major| PathBuf::from(format!("{LIBRARY}.{major}")));
        let paths = usual_folders().into_iter().flat_map(|folder| entries(&folder, LIBRARY)).chain(by_name);
        let mut opened = paths.filter_map(|path| Self::open(&path).ok());
        match opened.find(|nvrtc| (OLDEST_MAJOR..=newest_major).contains(&nvrtc.version.0)) {
            Some(nvrtc) => Ok(nvrtc),
            None => fail!(Gpu, "NVRTC, which compiles the GPU kernels, is missing; {REMEDY}"),
        }
    }

    fn open(path: &Path) -> Result<Self> {
        // SAFETY: these are NVIDIA's libraries, whose initializers ask nothing of the caller.
        let load = |path: &Path| unsafe { Library::new(path) };
        let builtins = path
            .parent()
            .and_then(|folder| entries(folder, BUILTINS).iter().find_map(|path| load(path).ok()));
        let Ok(library) = load(path) else { fail!(Gpu, "cannot load {}; {REMEDY}", path.display()) };
        let mut nvrtc = Self { library, _builtins: builtins, path: path.into(), version: (0, 0) };
        let (mut major, mut minor) = (0, 0);
        // SAFETY: that is the function's signature, and both places are valid.
        unsafe {
            nvrtc.function::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            )
        };
        nvrtc.version = (major, minor);
        Ok(nvrtc)
    }

    /// # Safety
    /// `F` must be the function's signature, and the result must not outlive `self`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        match unsafe { self.library.get::<F>(name.as_bytes()) } {
            Ok(function) => Ok(*function),
            Err(_) => {
                fail!(Gpu, "{} lacks {name}, so it is not NVRTC 12 or later; {REMEDY}", self.path.display())
            }
        }
    }

    /// Compiles `source`, which may include `headers` (names and texts), to a CUBIN.
    pub fn compile(&self, source: &str, headers: &[(&str, &str)], options: &[String]) -> Result<Vec<u8>> {
        let terminated = |text: &str| CString::new(text).expect("the source has no zero byte");
        let names: Vec<_> = headers.iter().map(|header| terminated(header.0)).collect();
        let texts: Vec<_> = headers.iter().map(|header| terminated(header.1)).collect();
        let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
        let [names, texts, options] =
            [&names, &texts, &options].map(|list| list.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());
        let (source, mut program) = (terminated(source), std::ptr::null_mut());

        // SAFETY: the signatures are those of nvrtc.h, and each buffer has the size that NVRTC asked for.
        let (status, cubin, log) = unsafe {
            type Create = unsafe extern "C" fn(
                *mut Program,
                *const c_char,
                *const c_char,
                c_int,
                Strings,
                Strings,
            ) -> c_int;
            let create: Create = self.function("nvrtcCreateProgram")?;
            let compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int =
                self.function("nvrtcCompileProgram")?;
            let destroy: unsafe extern "C" fn(*mut Program) -> c_int =
                self.function("nvrtcDestroyProgram")?;
            let fetch = |program: Program, name: &str| -> Result<Vec<u8>> {
                let mut length = 0;
                self.function::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("{name}Size"))?(
                    program,
                    &mut length,
                );
                let mut bytes = vec![0; length];
                if length > 0 {
                    self.function::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(name)?(
                        program,
                        bytes.as_mut_ptr(),
                    );
                }
                Ok(bytes)
            };
            let count = headers.len() as c_int;
            if create(
                &mut program,
                source.as_ptr(),
                c"kernels.cu".as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            ) != 0
            {
                fail!(Gpu, "NVRTC cannot start; free some memory");
            }
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let (cubin, log) = (fetch(program, "nvrtcGetCUBIN"), fetch(program, "nvrtcGetProgramLog"));
            destroy(&mut program);
            (status, cubin?, log?)
        };
        if status != 0 || cubin.is_empty() {
            let log = String::from_utf8_lossy(&log);
            let lines: Vec<_> = log.trim_end_matches('\0').lines().take(LOG_LINES).collect();
            let (major, minor) = self.version;
            fail!(
                Gpu,
                "NVRTC {major}.{minor} cannot compile the kernels; install one that knows this card. It says: {}",
                lines.join("\n")
            );
        }
        Ok(cubin)
    }
}
