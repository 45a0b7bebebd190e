//! The driver's calls for one card, in its primary context.
//!
//! Each call makes that context current first unless it is, so any thread may use any card.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::Cuda;
use super::calls::{NOT_READY, OUT_OF_MEMORY, SUCCESS, Status, calls, status_name};
use super::nvrtc::Image;
use crate::backend::gpu::platform::{Address, CardDriver, Facts, Handle, LaunchShape, Platform};
use crate::error::{GpuCause, Result};

/// The first compute capability whose tensor cores multiply 8-bit integers.
const TENSOR_CORE_CAPABILITY: u32 = 75;

thread_local! {
    /// The `serial` of the context that was last made current on this thread, or 0.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

/// Calls the driver in a context. Whoever uses it vouches for the arguments.
macro_rules! call {
    ($context:expr, $function:ident($($argument:expr),*)) => {
        $context.enter().and_then(|()| $context.check(stringify!($function), (calls().$function)($($argument),*)))
    };
}

fn to_handle<T>(raw: *mut T) -> Handle {
    Handle(raw.expose_provenance())
}

fn to_raw<T>(handle: Handle) -> *mut T {
    with_exposed_provenance_mut(handle.0)
}

/// A dimension that is too large stays so, for the driver to refuse.
fn grid_of(shape: LaunchShape) -> [u32; 3] {
    shape.grid.map(|blocks| blocks.try_into().unwrap_or(u32::MAX))
}

#[derive(Debug)]
pub struct CudaContext {
    ordinal: usize,
    /// No other context of this process has had it.
    serial: u64,
    device: sys::CUdevice,
    /// Null until it is retained.
    context: sys::CUcontext,
    /// In the order in which they were loaded.
    modules: Vec<sys::CUmodule>,
}

// SAFETY: the driver's handles may be used by any thread.
unsafe impl Send for CudaContext {}
// SAFETY: the driver's handles may be used by several threads at once.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    /// The driver must have started.
    pub fn open(ordinal: usize) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let serial = OPENED.fetch_add(1, Ordering::Relaxed) + 1;
        let mut card = Self { ordinal, serial, device: 0, context: null_mut(), modules: Vec::new() };
        // SAFETY: the place for the answer is valid.
        let status = unsafe { (calls().cuDeviceGet)(&mut card.device, ordinal as i32) };
        card.check("cuDeviceGet", status)?;
        let mut context = null_mut();
        // SAFETY: the place for the answer is valid.
        let status = unsafe { (calls().cuDevicePrimaryCtxRetain)(&mut context, card.device) };
        card.check("cuDevicePrimaryCtxRetain", status)?;
        card.context = context;
        Ok(card)
    }

    /// Its compute capability: 86 stands for 8.6.
    pub fn capability(&self) -> Result<u32> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(10 * major + minor)
    }

    pub fn load_module(&mut self, image: &Image) -> Result<()> {
        let mut module = null_mut();
        // SAFETY: the driver takes no length, but an image is whole, and so says where it ends.
        unsafe { call!(self, cuModuleLoadData(&mut module, image.0.as_ptr().cast())) }?;
        self.modules.push(module);
        Ok(())
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the place for the answer is valid.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
        Ok(value as u32)
    }

    fn enter(&self) -> Result<()> {
        if CURRENT.get() != self.serial {
            // SAFETY: the context is retained.
            self.check("cuCtxSetCurrent", unsafe { (calls().cuCtxSetCurrent)(self.context) })?;
            CURRENT.set(self.serial);
        }
        Ok(())
    }

    fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let cause = GpuCause::DriverCall {
            device: Cuda.device_name(self.ordinal),
            call,
            status: status_name(status),
            is_out_of_memory: status == OUT_OF_MEMORY,
        };
        Err(cause.into())
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        for &module in &self.modules {
            // SAFETY: the module is ours. No kernel is running, since each stream keeps the card open until it is drained.
            _ = unsafe { call!(self, cuModuleUnload(module)) };
        }
        if !self.context.is_null() {
            // SAFETY: the context was retained, and all that was made in it keeps the card open.
            unsafe { (calls().cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

impl CardDriver for CudaContext {
    fn facts(&self) -> Result<Facts> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most 255 bytes, which leaves a final zero.
        unsafe { call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)) }?;
        let capability = self.capability()?;
        let clock_kilohertz = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
        let bus_bits = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
        Ok(Facts {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            architecture: format!("sm_{capability}"),
            has_tensor_cores: capability >= TENSOR_CORE_CAPABILITY,
            has_watchdog: self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
            multiprocessors: self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1)
                as usize,
            bus: self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            // The memory makes two transfers in each cycle.
            peak_speed: 2e3 * f64::from(clock_kilohertz) * f64::from(bus_bits / 8),
        })
    }

    fn memory_bytes(&self) -> Result<(u64, u64)> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both places for the answers are valid.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free as u64, total as u64))
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        unsafe { call!(self, cuCtxSynchronize()) }
    }

    fn allocate(&self, bytes: u64) -> Result<Address> {
        let mut start = 0;
        // SAFETY: the place for the answer is valid.
        unsafe { call!(self, cuMemAlloc_v2(&mut start, bytes as usize)) }?;
        Ok(start)
    }

    unsafe fn free(&self, start: Address) {
        // SAFETY: the caller vouches that this is an allocation, and that it is idle.
        _ = unsafe { call!(self, cuMemFree_v2(start)) };
    }

    unsafe fn page_lock(&self, memory: *mut [u8]) -> Result<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller keeps the memory mapped.
        unsafe { call!(self, cuMemHostRegister_v2(memory.cast(), memory.len(), flags)) }
    }

    unsafe fn page_unlock(&self, start: *mut u8) {
        // SAFETY: the caller vouches that the range is locked, and that it is idle.
        _ = unsafe { call!(self, cuMemHostUnregister(start.cast())) };
    }

    fn mapped_address(&self, start: *mut u8) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the place for the answer is valid, and the driver only looks `start` up.
        unsafe { call!(self, cuMemHostGetDevicePointer_v2(&mut address, start.cast(), 0)) }?;
        Ok(address)
    }

    fn create_event(&self) -> Result<Handle> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the place for the answer is valid.
        unsafe { call!(self, cuEventCreate(&mut event, flags)) }?;
        Ok(to_handle(event))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        // SAFETY: the caller vouches for the handle.
        _ = unsafe { call!(self, cuEventDestroy_v2(to_raw(event))) };
    }

    unsafe fn query_event(&self, event: Handle) -> Result<bool> {
        self.enter()?;
        // SAFETY: the caller vouches for the handle.
        match unsafe { (calls().cuEventQuery)(to_raw(event)) } {
            NOT_READY => Ok(false),
            status => self.check("cuEventQuery", status).map(|()| true),
        }
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        unsafe { call!(self, cuEventSynchronize(to_raw(event))) }
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the place for the answer is valid.
        unsafe { call!(self, cuStreamCreate(&mut stream, flags)) }?;
        Ok(to_handle(stream))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: the caller vouches for the handle.
        _ = unsafe { call!(self, cuStreamDestroy_v2(to_raw(stream))) };
    }

    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        unsafe { call!(self, cuStreamSynchronize(to_raw(stream))) }
    }

    unsafe fn check_stream(&self, stream: Handle) -> Result<()> {
        self.enter()?;
        // SAFETY: the caller vouches for the handle.
        match unsafe { (calls().cuStreamQuery)(to_raw(stream)) } {
            NOT_READY => Ok(()),
            status => self.check("cuStreamQuery", status),
        }
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handles.
        unsafe { call!(self, cuEventRecord(to_raw(event), to_raw(stream))) }
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handles.
        unsafe { call!(self, cuStreamWaitEvent(to_raw(stream), to_raw(event), 0)) }
    }

    unsafe fn set_words(&self, stream: Handle, to: Address, value: u32, count: usize) -> Result<()> {
        // SAFETY: the caller vouches for the handle, and no host memory is touched.
        unsafe { call!(self, cuMemsetD32Async(to, value, count, to_raw(stream))) }
    }

    unsafe fn upload(&self, stream: Handle, from: *const [u8], to: Address) -> Result<()> {
        // SAFETY: the caller vouches for the handle and the memory.
        unsafe { call!(self, cuMemcpyHtoDAsync_v2(to, from.cast(), from.len(), to_raw(stream))) }
    }

    unsafe fn download(&self, stream: Handle, from: Address, to: *mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the handle and the memory.
        unsafe { call!(self, cuMemcpyDtoHAsync_v2(to.cast(), from, to.len(), to_raw(stream))) }
    }

    fn kernel(&self, module: usize, name: &CStr) -> Result<Handle> {
        let mut kernel = null_mut();
        // SAFETY: the place for the answer and the name are valid. A driver that loads lazily loads the kernel now.
        unsafe { call!(self, cuModuleGetFunction(&mut kernel, self.modules[module], name.as_ptr())) }?;
        Ok(to_handle(kernel))
    }

    unsafe fn occupancy(&self, kernel: Handle, threads: usize, shared_bytes: usize) -> Result<usize> {
        let mut blocks = 0;
        let kernel = to_raw(kernel);
        let threads = threads as i32;
        // SAFETY: the caller vouches for the handle, and the place for the answer is valid.
        unsafe {
            call!(
                self,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, kernel, threads, shared_bytes)
            )
        }?;
        Ok(blocks as usize)
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: Handle,
        shape: LaunchShape,
        arguments: &[u8],
    ) -> Result<()> {
        let [x, y, z] = grid_of(shape);
        let threads = shape.threads as u32;
        let shared = shape.shared_bytes as u32;
        let kernel = to_raw(kernel);
        let stream = to_raw(stream);
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        let parameters = parameters.as_mut_ptr();
        // SAFETY: the caller vouches for the handles and the struct, which the driver copies during the call.
        unsafe {
            call!(
                self,
                cuLaunchKernel(kernel, x, y, z, threads, 1, 1, shared, stream, parameters, null_mut())
            )
        }
    }

    fn create_graph(&self) -> Result<Handle> {
        let mut graph = null_mut();
        // SAFETY: the place for the answer is valid.
        unsafe { call!(self, cuGraphCreate(&mut graph, 0)) }?;
        Ok(to_handle(graph))
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: the caller vouches for the handle.
        _ = unsafe { call!(self, cuGraphDestroy(to_raw(graph))) };
    }

    unsafe fn add_to_graph(
        &self,
        graph: Handle,
        after: Option<Handle>,
        kernel: Handle,
        shape: LaunchShape,
        arguments: &[u8],
    ) -> Result<Handle> {
        let [x, y, z] = grid_of(shape);
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        let launch = sys::CUDA_KERNEL_NODE_PARAMS {
            func: to_raw(kernel),
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: shape.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes as u32,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        let earlier = after.map(to_raw);
        let dependencies = earlier.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        let count = usize::from(earlier.is_some());
        let mut node = null_mut();
        // SAFETY: the caller vouches for the handles and the struct, which the driver copies during the call.
        unsafe {
            call!(self, cuGraphAddKernelNode_v2(&mut node, to_raw(graph), dependencies, count, &launch))
        }?;
        Ok(to_handle(node))
    }

    unsafe fn instantiate(&self, graph: Handle) -> Result<Handle> {
        let mut executable = null_mut();
        // SAFETY: the caller vouches for the handle, and the place for the answer is valid.
        unsafe { call!(self, cuGraphInstantiateWithFlags(&mut executable, to_raw(graph), 0)) }?;
        Ok(to_handle(executable))
    }

    unsafe fn destroy_executable(&self, executable: Handle) {
        // SAFETY: the caller vouches for the handle.
        _ = unsafe { call!(self, cuGraphExecDestroy(to_raw(executable))) };
    }

    unsafe fn launch_graph(&self, stream: Handle, executable: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handles.
        unsafe { call!(self, cuGraphLaunch(to_raw(executable), to_raw(stream))) }
    }
}
