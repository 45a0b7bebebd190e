//! Every call of the CUDA driver, behind types that own what they stand for.
//!
//! The library is loaded at run time. Each call makes its own context current, so any thread may use any card.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::calls::{CALLS, NO_DEVICE, NOT_READY, OUT_OF_MEMORY, SUCCESS, Status, calls};
use crate::error::{Error, Result};

const OLDEST_VERSION: i32 = 12_000;

/// An address in a card's memory. 0 is null.
pub type Address = u64;

fn name_of(status: Status) -> String {
    let mut name = std::ptr::null();
    // SAFETY: the driver gives a string that lives as long as it does, or null.
    unsafe {
        (calls().cuGetErrorName)(status, &mut name);
        if name.is_null() { format!("error {status}") } else { CStr::from_ptr(name).to_string_lossy().into() }
    }
}

/// Calls the driver in a context. Whoever uses it vouches for the arguments.
macro_rules! call {
    ($context:expr, $function:ident($($argument:expr),*)) => {
        $context.enter().and_then(|()| $context.check(stringify!($function), (calls().$function)($($argument),*)))
    };
}

#[derive(Clone, Copy, Debug)]
pub struct Driver {
    /// 12040 is CUDA 12.4.
    pub version: i32,
    pub cards: usize,
}

/// Why no card can be used.
#[derive(Clone, Debug)]
pub enum Absence {
    NoLibrary,
    NoCard,
    /// With the cause and the remedy.
    Broken(String),
}

impl std::fmt::Display for Absence {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::NoLibrary => {
                "there is no libcuda.so.1; install NVIDIA's driver, and give a container --gpus all"
            }
            Self::NoCard => "the NVIDIA driver sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES",
            Self::Broken(why) => why,
        })
    }
}

impl Driver {
    pub fn get() -> Result<Self, Absence> {
        static DRIVER: LazyLock<Result<Driver, Absence>> = LazyLock::new(Driver::start);
        DRIVER.clone()
    }

    fn start() -> Result<Self, Absence> {
        let broken = |why: String| Err(Absence::Broken(format!("the NVIDIA driver {why}")));
        let (mut version, mut cards) = (0, 0);
        match *CALLS {
            Err(None) => return Err(Absence::NoLibrary),
            Err(Some(name)) => return broken(format!("lacks {name}; update it")),
            Ok(_) => {}
        }
        // SAFETY: each call gets valid places for its answers.
        let status = unsafe {
            (calls().cuDriverGetVersion)(&mut version);
            match (calls().cuInit)(0) {
                SUCCESS => (calls().cuDeviceGetCount)(&mut cards),
                status => status,
            }
        };
        match status {
            SUCCESS | NO_DEVICE if cards == 0 => Err(Absence::NoCard),
            SUCCESS if version < OLDEST_VERSION => broken("is older than CUDA 12; update it".into()),
            SUCCESS => Ok(Self { version, cards: cards as usize }),
            status => broken(format!("does not start ({}); check nvidia-smi", name_of(status))),
        }
    }

    pub fn open(self, ordinal: usize) -> Result<Arc<Context>> {
        let mut context = Context { ordinal, device: 0, raw: null_mut() };
        let mut raw = null_mut();
        // SAFETY: the driver has started, and both places are valid.
        unsafe {
            let status = (calls().cuDeviceGet)(&mut context.device, ordinal as i32);
            context.check("cuDeviceGet", status)?;
            context.check(
                "cuDevicePrimaryCtxRetain",
                (calls().cuDevicePrimaryCtxRetain)(&mut raw, context.device),
            )?;
        }
        context.raw = raw;
        Ok(Arc::new(context))
    }
}

/// What a card says of itself.
#[derive(Clone, Debug)]
pub struct Facts {
    pub name: String,
    /// 86 is compute capability 8.6.
    pub capability: u32,
    pub multiprocessors: usize,
    pub bus: u32,
    /// From the memory's clock and width, in bytes a second.
    pub peak_speed: f64,
}

/// A card's primary context.
#[derive(Debug)]
pub struct Context {
    pub ordinal: usize,
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

impl Context {
    fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained.
        self.check("cuCtxSetCurrent", unsafe { (calls().cuCtxSetCurrent)(self.raw) })
    }

    fn check(&self, function: &str, status: Status) -> Result<()> {
        let remedy = match status {
            SUCCESS => return Ok(()),
            OUT_OF_MEMORY => "free some of its memory, or raise --fit-target",
            _ => "check it with `preheat doctor`, or do without it with -dev",
        };
        Err(Error::Gpu(format!(
            "CUDA{} failed in {function} with {}; {remedy}",
            self.ordinal,
            name_of(status)
        )))
    }

    pub fn facts(&self) -> Result<Facts> {
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the place is valid.
            unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, self.device)) }
                .map(|()| value as u32)
        };
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most so many bytes, which leaves a final zero.
        unsafe { call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)) }?;
        let clock_kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
        let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
        Ok(Facts {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as usize,
            bus: attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            // Two transfers a cycle.
            peak_speed: 2e3 * f64::from(clock_kilohertz) * f64::from(bus_bits / 8),
        })
    }

    /// The free bytes, and all of them.
    pub fn memory_bytes(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both places are valid.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free as u64, total as u64))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it was retained, and all that was made in it holds a reference to it.
            unsafe { (calls().cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

// SAFETY: the driver's handles may be used by any thread, and by several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Declares a type that owns a handle of the driver.
macro_rules! owned {
    ($($(#[$doc:meta])* $name:ident($raw:ty), freed by $($free:ident),+;)+) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            context: Arc<Context>,
            raw: $raw,
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is ours. A failure here has been reported by an earlier call.
                $(_ = unsafe { call!(self.context, $free(self.raw)) };)+
            }
        }

        // SAFETY: as for a context.
        unsafe impl Send for $name {}
        // SAFETY: as for a context.
        unsafe impl Sync for $name {}
    )+};
}

owned! {
    /// One allocation on a card.
    Slab(Address), freed by cuMemFree_v2;
    /// Keeps host memory page-locked, so that all cards can copy to and from it while the host goes on.
    PageLock(*mut c_void), freed by cuMemHostUnregister;
    Module(sys::CUmodule), freed by cuModuleUnload;
    /// Work that a card does in order. Dropping it waits for that work.
    Stream(sys::CUstream), freed by cuStreamSynchronize, cuStreamDestroy_v2;
    /// A point in a stream. Until it is recorded, it counts as passed.
    Event(sys::CUevent), freed by cuEventDestroy_v2;
}

impl Slab {
    pub fn new(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        let mut raw = 0;
        // SAFETY: the place is valid.
        unsafe { call!(context, cuMemAlloc_v2(&mut raw, bytes as usize)) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    pub fn address(&self) -> Address {
        self.raw
    }
}

impl PageLock {
    /// # Safety
    /// The memory must outlive the lock, and no copy may span two locks.
    pub unsafe fn new(context: &Arc<Context>, memory: *mut [u8]) -> Result<Self> {
        let raw = memory.cast();
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(context, cuMemHostRegister_v2(raw, memory.len(), sys::CU_MEMHOSTREGISTER_PORTABLE)) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }
}

/// A kernel of a module that is still loaded.
#[derive(Clone, Copy, Debug)]
pub struct Function(sys::CUfunction);

// SAFETY: as for a context.
unsafe impl Send for Function {}
// SAFETY: as for a context.
unsafe impl Sync for Function {}

impl Module {
    /// `cubin` must be the compiler's output, whole: the driver takes no length.
    pub fn load(context: &Arc<Context>, cubin: &[u8]) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the image says how long it is.
        unsafe { call!(context, cuModuleLoadData(&mut raw, cubin.as_ptr().cast())) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    /// This also makes a driver that loads lazily load the kernel, and take its memory now.
    pub fn function(&self, name: &CStr) -> Result<Function> {
        let mut raw = null_mut();
        // SAFETY: the place and the name are valid.
        unsafe { call!(self.context, cuModuleGetFunction(&mut raw, self.raw, name.as_ptr())) }
            .map(|()| Function(raw))
    }
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the place is valid.
        unsafe { call!(context, cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    pub fn has_passed(&self) -> Result<bool> {
        self.context.enter()?;
        // SAFETY: the event is ours.
        match unsafe { (calls().cuEventQuery)(self.raw) } {
            NOT_READY => Ok(false),
            status => self.context.check("cuEventQuery", status).map(|()| true),
        }
    }

    /// Makes the host wait.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        if self.has_passed()? { Ok(()) } else { unsafe { call!(self.context, cuEventSynchronize(self.raw)) } }
    }
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the place is valid.
        unsafe { call!(context, cuStreamCreate(&mut raw, flags)) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    /// Makes the host wait for all of it.
    pub fn drain(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { call!(self.context, cuStreamSynchronize(self.raw)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.context, cuEventRecord(event.raw, self.raw)) }
    }

    /// Holds later work back until the event, of any card and as it is recorded now, has passed.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.context, cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    pub fn set_words(&self, to: Address, value: u32, count: usize) -> Result<()> {
        // SAFETY: it touches no host memory.
        unsafe { call!(self.context, cuMemsetD32Async(to, value, count, self.raw)) }
    }

    /// # Safety
    /// `from` must stay valid and unchanged until the stream has passed this point.
    pub unsafe fn upload(&self, from: *const [u8], to: Address) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(self.context, cuMemcpyHtoDAsync_v2(to, from.cast(), from.len(), self.raw)) }
    }

    /// # Safety
    /// `to` must stay valid and unused until the stream has passed this point.
    pub unsafe fn download(&self, from: Address, to: *mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(self.context, cuMemcpyDtoHAsync_v2(to.cast(), from, to.len(), self.raw)) }
    }

    /// # Safety
    /// The function must take one struct like `arguments`.
    pub unsafe fn launch(
        &self,
        function: Function,
        grid: [usize; 3],
        threads: usize,
        shared_bytes: usize,
        arguments: &impl Pod,
    ) -> Result<()> {
        let [x, y, z] = grid.map(|blocks| blocks.try_into().unwrap_or(u32::MAX));
        let mut pointers = [std::ptr::from_ref(arguments).cast_mut().cast()];
        let (threads, shared, pointers) = (threads as u32, shared_bytes as u32, pointers.as_mut_ptr());
        // SAFETY: the driver copies the struct during the call, and a kernel reaches only the card's memory.
        unsafe {
            call!(
                self.context,
                cuLaunchKernel(function.0, x, y, z, threads, 1, 1, shared, self.raw, pointers, null_mut())
            )
        }
    }
}
