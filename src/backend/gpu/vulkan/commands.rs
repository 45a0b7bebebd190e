//! Turns a list of commands into a command buffer, in which each waits for the one before.

use std::sync::Arc;

use ash::vk::{self, AccessFlags2 as Access, PipelineStageFlags2 as Stage};

use super::device::{Device, Engine};
use super::memory::{Allocation, Place, Span};
use super::pipelines::{Constants, Pipelines};
use super::shaders::codebook_words;
use crate::error::Result;

/// The room for one kernel's arguments. It is a multiple of any device's alignment.
const ARGUMENT_BYTES: usize = 512;
/// The arguments of so many launches reach the card with one update, which may have up to 64 KiB.
const LAUNCHES_PER_UPDATE: usize = 128;

pub enum Command {
    /// Its arguments are the next in the list.
    Launch {
        pipeline: vk::Pipeline,
        grid: [u32; 3],
    },
    /// It copies as many bytes as both spans have.
    Copy {
        from: Span,
        to: Span,
    },
    Fill {
        to: Span,
        value: u32,
    },
}

#[derive(Default)]
pub struct CommandList {
    pub commands: Vec<Command>,
    arguments: Vec<u8>,
}

impl CommandList {
    pub fn launch(&mut self, pipeline: vk::Pipeline, grid: [usize; 3], arguments: &[u8]) {
        assert!(arguments.len() <= ARGUMENT_BYTES);
        self.commands.push(Command::Launch { pipeline, grid: grid.map(|blocks| blocks as u32) });
        self.arguments.extend_from_slice(arguments);
        self.arguments.resize(self.arguments.len().next_multiple_of(ARGUMENT_BYTES), 0);
    }

    pub fn clear(&mut self) {
        self.commands.clear();
        self.arguments.clear();
    }
}

/// What every launch on a card uses. One buffer of arguments is enough, since all launches go through one queue in order.
pub struct Bindings {
    device: Arc<Device>,
    pub pipelines: Pipelines,
    pub codebooks: Allocation,
    arguments: Allocation,
    pool: vk::DescriptorPool,
    set: vk::DescriptorSet,
}

impl Bindings {
    /// The codebooks have yet to be uploaded.
    pub fn new(device: &Arc<Device>, pipelines: Pipelines) -> Result<Self> {
        let kind = vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC;
        let codebooks = Allocation::new(device, Place::Card, size_of_val(&codebook_words()[..]) as u64)?;
        let arguments = Allocation::new(device, Place::Card, (LAUNCHES_PER_UPDATE * ARGUMENT_BYTES) as u64)?;
        let sizes = [vk::DescriptorPoolSize { ty: kind, descriptor_count: 1 }];
        // SAFETY: the description is valid.
        let pool = unsafe {
            device.raw.create_descriptor_pool(
                &vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes),
                None,
            )
        };
        let pool = device.check("vkCreateDescriptorPool", pool)?;
        let layouts = [pipelines.set_layout];
        let mut made = Self {
            device: Arc::clone(device),
            pipelines,
            codebooks,
            arguments,
            pool,
            set: Default::default(),
        };
        // SAFETY: the pool has room for this one set.
        let sets = unsafe {
            device.raw.allocate_descriptor_sets(
                &vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts),
            )
        };
        made.set = device.check("vkAllocateDescriptorSets", sets)?[0];
        let buffers = [vk::DescriptorBufferInfo {
            buffer: made.arguments.span(0).buffer,
            offset: 0,
            range: ARGUMENT_BYTES as u64,
        }];
        let write =
            vk::WriteDescriptorSet::default().dst_set(made.set).descriptor_type(kind).buffer_info(&buffers);
        // SAFETY: the set is new, and the buffer lives as long as it does.
        unsafe { device.raw.update_descriptor_sets(&[write], &[]) };
        Ok(made)
    }
}

impl Drop for Bindings {
    fn drop(&mut self) {
        // SAFETY: the pool is ours, and no kernel is running.
        unsafe { self.device.raw.destroy_descriptor_pool(self.pool, None) };
    }
}

/// Stages, with their reads and their writes.
type Scope = (Stage, Access);

const COPIES: Scope =
    (Stage::ALL_TRANSFER, Access::from_raw(Access::TRANSFER_READ.as_raw() | Access::TRANSFER_WRITE.as_raw()));
const KERNELS: Scope =
    (Stage::COMPUTE_SHADER, Access::from_raw(Access::SHADER_READ.as_raw() | Access::SHADER_WRITE.as_raw()));
const ARGUMENTS: Scope = (Stage::COMPUTE_SHADER, Access::UNIFORM_READ);
const EVERYTHING: Scope =
    (Stage::ALL_COMMANDS, Access::from_raw(Access::MEMORY_READ.as_raw() | Access::MEMORY_WRITE.as_raw()));
const HOST: Scope = (Stage::HOST, Access::HOST_READ);

/// A command buffer. It has a pool of its own, so that any thread may record it.
pub struct Recording {
    device: Arc<Device>,
    pub engine: Engine,
    pool: vk::CommandPool,
    pub buffer: vk::CommandBuffer,
}

impl Recording {
    pub fn new(device: &Arc<Device>, engine: Engine) -> Result<Self> {
        let description = vk::CommandPoolCreateInfo::default().queue_family_index(device.family_of(engine));
        // SAFETY: the description is valid.
        let pool = device
            .check("vkCreateCommandPool", unsafe { device.raw.create_command_pool(&description, None) })?;
        let mut made = Self { device: Arc::clone(device), engine, pool, buffer: Default::default() };
        // SAFETY: the pool is ours alone.
        let buffers = unsafe {
            device.raw.allocate_command_buffers(
                &vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1),
            )
        };
        made.buffer = device.check("vkAllocateCommandBuffers", buffers)?[0];
        Ok(made)
    }

    /// Replaces its contents. The host can read what they write once they have ended.
    ///
    /// # Safety
    /// It must not be pending, and all that the commands name must be live.
    pub unsafe fn record(
        &mut self,
        list: &CommandList,
        bindings: &Bindings,
        usage: vk::CommandBufferUsageFlags,
    ) -> Result<()> {
        let Self { device, buffer, .. } = &*self;
        let mut updates = list.arguments.chunks(LAUNCHES_PER_UPDATE * ARGUMENT_BYTES);
        let mut launches = 0;
        let mut last = EVERYTHING;
        // SAFETY: the caller vouches for the buffer and the commands.
        unsafe {
            device.check(
                "vkResetCommandPool",
                device.raw.reset_command_pool(self.pool, vk::CommandPoolResetFlags::empty()),
            )?;
            device.check(
                "vkBeginCommandBuffer",
                device.raw.begin_command_buffer(*buffer, &vk::CommandBufferBeginInfo::default().flags(usage)),
            )?;
            for command in &list.commands {
                let scope = if let Command::Launch { .. } = command { KERNELS } else { COPIES };
                if scope == KERNELS && launches % LAUNCHES_PER_UPDATE == 0 {
                    self.barrier(EVERYTHING, COPIES);
                    device.raw.cmd_update_buffer(
                        *buffer,
                        bindings.arguments.span(0).buffer,
                        0,
                        updates.next().unwrap_or_default(),
                    );
                    self.barrier(COPIES, ARGUMENTS);
                }
                // Each barrier reaches back over earlier commands of the other kind too.
                self.barrier(if last == scope { scope } else { EVERYTHING }, scope);
                last = scope;
                match *command {
                    Command::Launch { pipeline, grid } => {
                        self.dispatch(pipeline, grid, launches % LAUNCHES_PER_UPDATE, bindings);
                        launches += 1;
                    }
                    Command::Copy { from, to } => {
                        let region = vk::BufferCopy {
                            src_offset: from.offset,
                            dst_offset: to.offset,
                            size: from.bytes.min(to.bytes),
                        };
                        device.raw.cmd_copy_buffer(*buffer, from.buffer, to.buffer, &[region]);
                    }
                    Command::Fill { to, value } => {
                        device.raw.cmd_fill_buffer(*buffer, to.buffer, to.offset, to.bytes, value)
                    }
                }
            }
            self.barrier(EVERYTHING, HOST);
            device.check("vkEndCommandBuffer", device.raw.end_command_buffer(*buffer))
        }
    }

    /// # Safety
    /// The buffer must be recording.
    unsafe fn barrier(&self, earlier: Scope, later: Scope) {
        let barriers = [vk::MemoryBarrier2::default()
            .src_stage_mask(earlier.0)
            .src_access_mask(earlier.1)
            .dst_stage_mask(later.0)
            .dst_access_mask(later.1)];
        // SAFETY: the caller vouches for the buffer.
        unsafe {
            self.device
                .raw
                .cmd_pipeline_barrier2(self.buffer, &vk::DependencyInfo::default().memory_barriers(&barriers))
        };
    }

    /// # Safety
    /// The buffer must be recording, and the pipeline must be one of the bindings'.
    unsafe fn dispatch(&self, pipeline: vk::Pipeline, grid: [u32; 3], arguments: usize, bindings: &Bindings) {
        let Device { raw, physical, .. } = &*self.device;
        let layout = bindings.pipelines.layout;
        let point = vk::PipelineBindPoint::COMPUTE;
        // SAFETY: the caller vouches for the buffer and the pipeline.
        unsafe {
            raw.cmd_bind_pipeline(self.buffer, point, pipeline);
            raw.cmd_bind_descriptor_sets(
                self.buffer,
                point,
                layout,
                0,
                &[bindings.set],
                &[(arguments * ARGUMENT_BYTES) as u32],
            );
            for first_block in (0..grid[0]).step_by(physical.widest_grid as usize) {
                let constants = Constants { codebooks: bindings.codebooks.address, grid, first_block };
                raw.cmd_push_constants(
                    self.buffer,
                    layout,
                    vk::ShaderStageFlags::COMPUTE,
                    0,
                    bytemuck::bytes_of(&constants),
                );
                raw.cmd_dispatch(
                    self.buffer,
                    physical.widest_grid.min(grid[0] - first_block),
                    grid[1],
                    grid[2],
                );
            }
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: the pool is ours. A stream keeps a recording until it has ended.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) };
    }
}
