//! Calls one copy of NVRTC, NVIDIA's run-time compiler. It needs no driver and no toolkit.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::search::{INSTALL_REMEDY, entries_starting_with};
use crate::error::{Result, fail};

const BUILTINS: &str = "libnvrtc-builtins.so";
/// How much of the compiler's log goes into a message.
const LOG_LINES: usize = 8;

// The signatures of nvrtc.h. Each function returns 0 for success.
type Program = *mut c_void;
type Strings = *const *const c_char;
type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type GetNumbers = unsafe extern "C" fn(*mut c_int) -> c_int;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

/// What to compile for, with a compute capability: 86 stands for 8.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Machine code for cards of this capability.
    Cubin(u32),
    /// Portable code, which the driver compiles further for a card of this capability or a later one.
    Ptx(u32),
}

impl fmt::Display for Target {
    /// Writes the name that NVRTC has for it.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cubin(capability) => write!(out, "sm_{capability}"),
            Self::Ptx(capability) => write!(out, "compute_{capability}"),
        }
    }
}

/// The whole of NVRTC's output: a CUBIN, or PTX with its final zero byte.
pub struct Image(pub Vec<u8>);

pub struct Nvrtc {
    library: Library,
    /// NVRTC loads this library by name. Outside the loader's path, that works only if it is loaded already.
    _builtins: Option<Library>,
    path: PathBuf,
    /// The major and the minor number.
    pub version: (i32, i32),
    /// The compute capabilities that it compiles for.
    pub capabilities: Vec<u32>,
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version;
        write!(out, "{major}.{minor}, {}", self.path.display())
    }
}

impl Nvrtc {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: these are NVIDIA's libraries, whose initializers ask nothing of the caller.
        let load = |path: &Path| unsafe { Library::new(path) }.ok();
        let beside = path.parent().map(|folder| entries_starting_with(folder, BUILTINS)).unwrap_or_default();
        let builtins = beside.iter().find_map(|path| load(path));
        let Some(library) = load(path) else {
            fail!(Gpu, "cannot load {}; {INSTALL_REMEDY}", path.display())
        };
        let mut nvrtc = Self {
            library,
            _builtins: builtins,
            path: path.into(),
            version: (0, 0),
            capabilities: Vec::new(),
        };
        nvrtc.version = nvrtc.ask_version()?;
        nvrtc.capabilities = nvrtc.ask_capabilities()?;
        Ok(nvrtc)
    }

    fn ask_version(&self) -> Result<(i32, i32)> {
        let mut version = (0, 0);
        // SAFETY: that is the function's signature, and both places are valid.
        unsafe { self.function::<GetVersion>("nvrtcVersion")?(&mut version.0, &mut version.1) };
        Ok(version)
    }

    fn ask_capabilities(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: that is the function's signature, and the place is valid.
        unsafe { self.function::<GetNumbers>("nvrtcGetNumSupportedArchs")?(&mut count) };
        let mut capabilities = vec![0u32; count.try_into().unwrap_or(0)];
        // SAFETY: that is the function's signature, and the list is as long as NVRTC has just said.
        unsafe { self.function::<GetNumbers>("nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr().cast()) };
        Ok(capabilities)
    }

    /// # Safety
    /// `F` must be the function's signature, and the result must not outlive `self`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let Ok(function) = (unsafe { self.library.get::<F>(name.as_bytes()) }) else {
            fail!(
                Gpu,
                "{} lacks {name}, so it is not NVRTC 12 or later; {INSTALL_REMEDY}",
                self.path.display()
            )
        };
        Ok(*function)
    }

    /// Compiles `source`, which may include `headers` (each a name and a text). The options must name the target.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
        target: Target,
    ) -> Result<Image> {
        let source = terminated(source);
        let names: Vec<_> = headers.iter().map(|(name, _)| terminated(name)).collect();
        let texts: Vec<_> = headers.iter().map(|(_, text)| terminated(text)).collect();
        let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
        let output = match target {
            Target::Cubin(_) => "nvrtcGetCUBIN",
            Target::Ptx(_) => "nvrtcGetPTX",
        };

        // SAFETY: the signatures are those of nvrtc.h. Each list has the length that goes with it, and its strings
        // outlive the program, which is used only between its creation and its destruction.
        let (status, image, log) = unsafe {
            let create: Create = self.function("nvrtcCreateProgram")?;
            let compile: Compile = self.function("nvrtcCompileProgram")?;
            let destroy: Destroy = self.function("nvrtcDestroyProgram")?;
            let mut program = std::ptr::null_mut();
            let status = create(
                &mut program,
                source.as_ptr(),
                c"kernels.cu".as_ptr(),
                headers.len() as c_int,
                pointers(&texts).as_ptr(),
                pointers(&names).as_ptr(),
            );
            if status != 0 {
                fail!(Gpu, "NVRTC cannot start; free some memory");
            }
            let status = compile(program, options.len() as c_int, pointers(&options).as_ptr());
            let image = self.fetch(program, output);
            let log = self.fetch(program, "nvrtcGetProgramLog");
            destroy(&mut program);
            (status, image?, log?)
        };
        if status != 0 || image.is_empty() {
            let log = String::from_utf8_lossy(&log);
            let lines: Vec<_> = log.trim_end_matches('\0').lines().take(LOG_LINES).collect();
            let (major, minor) = self.version;
            fail!(
                Gpu,
                "NVRTC {major}.{minor} cannot compile the kernels for {target}; install another version. It says: {}",
                lines.join("\n")
            );
        }
        Ok(Image(image))
    }

    /// Gets one of a program's results with the function `getter`, after asking its twin for the size.
    ///
    /// # Safety
    /// The program must be live, and the two functions must have the signatures `GetBytes` and `GetSize`.
    unsafe fn fetch(&self, program: Program, getter: &str) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the caller vouches for the program and the signature, and the place is valid.
        unsafe { self.function::<GetSize>(&format!("{getter}Size"))?(program, &mut length) };
        let mut bytes = vec![0; length];
        if length > 0 {
            // SAFETY: the buffer has the size that NVRTC has just asked for.
            unsafe { self.function::<GetBytes>(getter)?(program, bytes.as_mut_ptr()) };
        }
        Ok(bytes)
    }
}

fn terminated(text: &str) -> CString {
    CString::new(text).expect("the source has no zero byte")
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}
