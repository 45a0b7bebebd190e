//! The driver's functions. Their signatures are checked against cudarc's, but they return a plain number: a newer
//! driver has codes that cudarc's enum lacks, and such a value of an enum would be undefined behaviour.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use cudarc::driver::sys::{
    self, CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUgraph, CUgraphExec, CUgraphNode, CUmodule, CUresult, CUstream,
};
use libloading::Library;

/// The driver installs the first. The second may be a toolkit's stub, which exists only to be linked against.
const LIBRARIES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

pub type Status = u32;

pub const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
pub const NO_DEVICE: Status = CUresult::CUDA_ERROR_NO_DEVICE as Status;
pub const NOT_READY: Status = CUresult::CUDA_ERROR_NOT_READY as Status;
pub const OUT_OF_MEMORY: Status = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;

/// What keeps the driver from being loaded.
pub enum Missing {
    Library,
    Function(&'static str),
}

/// # Safety
/// `F` must be the function's signature.
unsafe fn function<F: Copy>(library: &Library, name: &'static str) -> Result<F, Missing> {
    // SAFETY: the caller vouches for the type.
    let symbol = unsafe { library.get::<F>(name.as_bytes()) };
    symbol.map(|symbol| *symbol).map_err(|_| Missing::Function(name))
}

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub struct Calls {
            pub cuGetErrorName: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status),+
        }

        $(const _: unsafe fn($($argument),*) -> CUresult = sys::$name;)+

        fn load() -> Result<Calls, Missing> {
            // SAFETY: this is NVIDIA's library, whose initializers ask nothing of the caller.
            let library = LIBRARIES.into_iter().find_map(|name| unsafe { Library::new(name) }.ok());
            // It is never unloaded, so its functions stay valid.
            let library = ManuallyDrop::new(library.ok_or(Missing::Library)?);
            // SAFETY: each function has the type that NVIDIA's header declares.
            unsafe {
                Ok(Calls {
                    cuGetErrorName: function(&library, "cuGetErrorName")?,
                    $($name: function(&library, stringify!($name))?),+
                })
            }
        }
    };
}

calls! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuCtxSynchronize();
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void
    );
    cuGraphCreate(*mut CUgraph, c_uint);
    cuGraphDestroy(CUgraph);
    cuGraphAddKernelNode_v2(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuStreamQuery(CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
}

pub static CALLS: LazyLock<Result<Calls, Missing>> = LazyLock::new(load);

/// The functions of a driver that is known to have been loaded.
pub fn calls() -> &'static Calls {
    let Ok(calls) = &*CALLS else { unreachable!("a driver that started has every function") };
    calls
}

/// The driver's own name for a status, such as `CUDA_ERROR_OUT_OF_MEMORY`.
pub fn status_name(status: Status) -> String {
    let mut name = std::ptr::null();
    // SAFETY: the driver gives a string that lives as long as it is loaded, or null.
    unsafe {
        (calls().cuGetErrorName)(status, &mut name);
        if name.is_null() { format!("error {status}") } else { CStr::from_ptr(name).to_string_lossy().into() }
    }
}
