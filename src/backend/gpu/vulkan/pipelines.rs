//! A device's kernels. The driver compiles a pipeline for each kernel and size of shared memory when it is first used.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError};

use ash::vk;

use super::device::Device;
use super::shaders::shader_of;
use crate::backend::gpu::platform::Address;
use crate::backend::gpu::variants::Variant;
use crate::error::Result;

/// Shared memory is given in powers of two from this on, so that a model needs few pipelines.
const SMALLEST_SHARED_BYTES: usize = 4096;
const QUAD_BYTES: usize = 16;

/// The push constants of `common.glsl`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Constants {
    pub codebooks: Address,
    pub grid: [u32; 3],
    pub first_block: u32,
}

struct Kernel {
    variant: usize,
    name: &'static CStr,
    code: &'static [u8],
    /// Its place in its module.
    index: usize,
    type_mask: u64,
    /// Each with its bytes of shared memory.
    pipelines: Mutex<Vec<(usize, vk::Pipeline)>>,
}

pub struct Pipelines {
    device: Arc<Device>,
    /// Its one binding is the kernel's arguments.
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    kernels: Vec<Kernel>,
}

impl Pipelines {
    pub fn new(device: &Arc<Device>, variants: &[Variant]) -> Result<Self> {
        let mut kernels = Vec::new();
        for (number, variant) in variants.iter().enumerate() {
            for (index, &name) in variant.module.kernels.iter().enumerate() {
                let code = shader_of(
                    variant.module,
                    &name.to_string_lossy(),
                    device.physical.fragment_side.is_some(),
                );
                let type_mask = variant.type_mask();
                kernels.extend(code.map(|code| Kernel {
                    variant: number,
                    name,
                    code,
                    index,
                    type_mask,
                    pipelines: Mutex::default(),
                }));
            }
        }
        let mut made = Self {
            device: Arc::clone(device),
            set_layout: Default::default(),
            layout: Default::default(),
            kernels,
        };

        let stage = vk::ShaderStageFlags::COMPUTE;
        let bindings = [vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC)
            .descriptor_count(1)
            .stage_flags(stage)];
        // SAFETY: the description is valid.
        let set_layout = unsafe {
            device.raw.create_descriptor_set_layout(
                &vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings),
                None,
            )
        };
        made.set_layout = device.check("vkCreateDescriptorSetLayout", set_layout)?;
        let constants =
            [vk::PushConstantRange::default().stage_flags(stage).size(size_of::<Constants>() as u32)];
        let sets = [made.set_layout];
        let description =
            vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&constants);
        // SAFETY: the description is valid.
        made.layout = device.check("vkCreatePipelineLayout", unsafe {
            device.raw.create_pipeline_layout(&description, None)
        })?;
        Ok(made)
    }

    /// The index of a kernel in the variant with this index.
    pub fn find(&self, variant: usize, name: &CStr) -> Option<usize> {
        self.kernels.iter().position(|kernel| kernel.variant == variant && kernel.name == name)
    }

    /// It lives as long as `self`.
    pub fn pipeline(&self, kernel: usize, shared_bytes: usize) -> Result<vk::Pipeline> {
        let shared_bytes = match shared_bytes {
            0 => QUAD_BYTES,
            bytes => bytes
                .next_power_of_two()
                .clamp(SMALLEST_SHARED_BYTES, self.device.physical.facts.shared_bytes),
        };
        let kernel = &self.kernels[kernel];
        let mut known = kernel.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, pipeline)) = known.iter().find(|(bytes, _)| *bytes == shared_bytes) {
            return Ok(pipeline);
        }
        let pipeline = self.compile(kernel, shared_bytes)?;
        known.push((shared_bytes, pipeline));
        Ok(pipeline)
    }

    fn compile(&self, kernel: &Kernel, shared_bytes: usize) -> Result<vk::Pipeline> {
        let Device { raw, physical, .. } = &*self.device;
        let code: Vec<u32> = kernel.code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        // SAFETY: the code is valid SPIR-V.
        let module =
            unsafe { raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
        let module = self.device.check("vkCreateShaderModule", module)?;

        // The specialization constants, by their numbers.
        let constants = [
            kernel.index as u32,
            physical.subgroup_size,
            (shared_bytes / QUAD_BYTES) as u32,
            kernel.type_mask as u32,
            (kernel.type_mask >> 32) as u32,
            physical.fragment_side.unwrap_or(0),
        ];
        let entry = |id: u32| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..constants.len() as u32).map(entry).collect();
        let specialization =
            vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::bytes_of(&constants));
        // With this flag and SPIR-V 1.5, every subgroup is full, and has the size that the device reports.
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&specialization);
        let description = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: the description is valid, and the pipeline does not need the module afterwards.
        let pipelines = unsafe {
            let pipelines = raw.create_compute_pipelines(vk::PipelineCache::null(), &[description], None);
            raw.destroy_shader_module(module, None);
            pipelines
        };
        self.device
            .check("vkCreateComputePipelines", pipelines.map(|made| made[0]).map_err(|(_, status)| status))
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        let raw = &self.device.raw;
        // SAFETY: these are ours. No kernel is running, since each stream keeps the card open until it is drained.
        unsafe {
            for kernel in &mut self.kernels {
                let pipelines = kernel.pipelines.get_mut().unwrap_or_else(PoisonError::into_inner);
                pipelines.iter().for_each(|&(_, pipeline)| raw.destroy_pipeline(pipeline, None));
            }
            raw.destroy_pipeline_layout(self.layout, None);
            raw.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::KernelTypes;
    use crate::backend::gpu::vulkan::INSTANCE;

    /// The driver can be made to print each pipeline's statistics after its name.
    #[test]
    #[ignore = "it needs a driver; scripts/check-kernels runs it with RADV"]
    fn the_first_device_compiles_every_shader() {
        let device = Device::open(INSTANCE.as_ref().unwrap(), 0).unwrap();
        let mut variants = KernelTypes::supported().variants();
        variants.extend(KernelTypes::own_variants());
        let pipelines = Pipelines::new(&device, &variants).unwrap();
        for (index, kernel) in pipelines.kernels.iter().enumerate() {
            let types = &variants[kernel.variant].types;
            let types = if types.len() > 4 { "all types".into() } else { format!("{types:?}") };
            eprintln!("kernel: {} {types}", kernel.name.to_string_lossy());
            assert_ne!(pipelines.pipeline(index, SMALLEST_SHARED_BYTES).unwrap(), vk::Pipeline::null());
        }
    }
}
