//! An open Vulkan device with its queues. All that is made on it keeps it open.

use std::sync::{Arc, Mutex, PoisonError};

use ash::prelude::VkResult;
use ash::{ext, khr, vk};

use super::Vulkan;
use super::instance::{Instance, Physical};
use crate::backend::gpu::platform::Platform;
use crate::error::{GpuCause, Result, fail};
use crate::settings::CardName;

/// Which queue takes some work. Copies overlap with kernels only where the device has a queue for them alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Compute,
    Copy,
}

pub struct Device {
    pub raw: ash::Device,
    pub instance: &'static Instance,
    pub physical: &'static Physical,
    name: CardName,
    /// That of the compute queue, and that of the copy queue if there is one.
    pub families: Vec<u32>,
    queues: Vec<Mutex<vk::Queue>>,
}

fn check<T>(name: CardName, call: &'static str, result: VkResult<T>) -> Result<T> {
    result.map_err(|status| {
        let is_out_of_memory = status == vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
        GpuCause::DriverCall {
            device: name.to_string(),
            call,
            status: format!("VK_{status:?}"),
            is_out_of_memory,
        }
        .into()
    })
}

impl Device {
    pub fn open(instance: &'static Instance, ordinal: usize) -> Result<Arc<Self>> {
        use vk::QueueFlags as Flags;
        let physical = &instance.cards[ordinal];
        let name = CardName { platform: Vulkan.name(), ordinal };
        // SAFETY: the device is one of the instance's.
        let all = unsafe { instance.raw.get_physical_device_queue_family_properties(physical.handle) };
        let family = |wanted: Flags, unwanted: Flags| {
            all.iter().position(|family| {
                family.queue_flags.contains(wanted) && !family.queue_flags.intersects(unwanted)
            })
        };
        // A queue without graphics does not take turns with the desktop.
        let Some(compute) =
            family(Flags::COMPUTE, Flags::GRAPHICS).or(family(Flags::COMPUTE, Flags::empty()))
        else {
            fail!(Gpu, "{name} has no queue that computes")
        };
        let copy = family(
            Flags::TRANSFER,
            Flags::COMPUTE | Flags::GRAPHICS | Flags::VIDEO_DECODE_KHR | Flags::VIDEO_ENCODE_KHR,
        );
        let families: Vec<u32> = [compute].into_iter().chain(copy).map(|index| index as u32).collect();
        let queues: Vec<_> = families
            .iter()
            .map(|&family| {
                vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])
            })
            .collect();

        let has_fragments = physical.fragment_side.is_some();
        let extensions = [
            (physical.import_alignment.is_some(), ext::external_memory_host::NAME),
            (physical.has_budget, ext::memory_budget::NAME),
            (has_fragments, khr::cooperative_matrix::NAME),
        ];
        let extensions: Vec<_> =
            extensions.into_iter().filter(|(has, _)| *has).map(|(_, name)| name.as_ptr()).collect();
        let basic = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let mut first = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut second = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .scalar_block_layout(true)
            .timeline_semaphore(true)
            .shader_float16(has_fragments)
            .vulkan_memory_model(has_fragments)
            .vulkan_memory_model_device_scope(has_fragments);
        let mut third = vk::PhysicalDeviceVulkan13Features::default()
            .compute_full_subgroups(true)
            .maintenance4(true)
            .shader_integer_dot_product(true)
            .synchronization2(true);
        let mut fragments =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut description = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&basic)
            .push_next(&mut first)
            .push_next(&mut second)
            .push_next(&mut third);
        if has_fragments {
            description = description.push_next(&mut fragments);
        }
        // SAFETY: the device has all that is asked for.
        let raw = check(name, "vkCreateDevice", unsafe {
            instance.raw.create_device(physical.handle, &description, None)
        })?;
        // SAFETY: one queue of each family has been asked for.
        let queues =
            families.iter().map(|&family| Mutex::new(unsafe { raw.get_device_queue(family, 0) })).collect();
        Ok(Arc::new(Self { raw, instance, physical, name, families, queues }))
    }

    pub fn check<T>(&self, call: &'static str, result: VkResult<T>) -> Result<T> {
        check(self.name, call, result)
    }

    fn index_of(&self, engine: Engine) -> usize {
        if engine == Engine::Copy { self.families.len() - 1 } else { 0 }
    }

    pub fn family_of(&self, engine: Engine) -> u32 {
        self.families[self.index_of(engine)]
    }

    /// # Safety
    /// All that the submission uses must live until it has ended.
    pub unsafe fn submit(&self, engine: Engine, submission: vk::SubmitInfo2) -> Result<()> {
        let queue = self.queues[self.index_of(engine)].lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the queue is locked, and the caller vouches for the rest.
        self.check("vkQueueSubmit2", unsafe {
            self.raw.queue_submit2(*queue, &[submission], vk::Fence::null())
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made on it has been dropped, and each stream has waited for its work.
        unsafe { self.raw.destroy_device(None) };
    }
}
