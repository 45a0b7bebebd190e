//! The driver's functions. Their signatures are checked against cudarc's, but they return a plain number: a newer
//! driver has codes that cudarc's enum lacks, and such a value of an enum would be undefined behaviour.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmodule, CUresult,
    CUstream,
};

pub type Status = u32;

pub const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
pub const NO_DEVICE: Status = CUresult::CUDA_ERROR_NO_DEVICE as Status;
pub const NOT_READY: Status = CUresult::CUDA_ERROR_NOT_READY as Status;
pub const OUT_OF_MEMORY: Status = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub struct Calls {
            pub cuGetErrorName: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status),+
        }

        $(const _: unsafe fn($($argument),*) -> CUresult = sys::$name;)+

        fn load() -> Result<Calls, Option<&'static str>> {
            // SAFETY: this is NVIDIA's library, which stays loaded, and each function has the type that it declares.
            unsafe {
                if !sys::is_culib_present() {
                    return Err(None);
                }
                Ok(Calls {
                    cuGetErrorName: *sys::culib().get(&b"cuGetErrorName"[..]).map_err(|_| "cuGetErrorName")?,
                    $($name: *sys::culib().get(stringify!($name).as_bytes()).map_err(|_| stringify!($name))?),+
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
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void
    );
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

/// The error has the name of a function that the library lacks, or none if there is no library.
pub static CALLS: LazyLock<Result<Calls, Option<&'static str>>> = LazyLock::new(load);

/// Once the driver has started.
pub fn calls() -> &'static Calls {
    CALLS.as_ref().expect("a driver that started has every function")
}
