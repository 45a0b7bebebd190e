//! A card's compute stream.

use std::sync::Arc;

use bytemuck::Pod;

use super::kernels::Kernel;
use crate::backend::gpu::card::Card;
use crate::backend::gpu::driver::{Address, Stream};
use crate::error::{Cause, Error, Result};

/// An error in a form that can be reported again.
enum Failure {
    Caused(Cause),
    Message(String),
}

pub struct Queue {
    stream: Stream,
    pub card: Arc<Card>,
    /// The slab's start. Its first word is zero between launches, for `project` to count its blocks in.
    pub slab: Address,
    pub tensor_cores: bool,
    /// The first failure. After one, nothing more is launched.
    failure: Option<Failure>,
}

impl Queue {
    pub fn new(card: &Arc<Card>, slab: Address) -> Result<Self> {
        let stream = Stream::new(&card.context)?;
        stream.set_words(slab, 0, 1)?;
        Ok(Self {
            stream,
            card: Arc::clone(card),
            slab,
            tensor_cores: card.has_tensor_cores(),
            failure: None,
        })
    }

    /// The stream, unless something has failed.
    pub fn stream(&self) -> Result<&Stream> {
        match &self.failure {
            None => Ok(&self.stream),
            Some(Failure::Caused(cause)) => Err(Error::Caused(cause.clone())),
            Some(Failure::Message(message)) => Err(Error::Gpu(message.clone())),
        }
    }

    /// Keeps the error of an operation that cannot return one.
    pub fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert_with(|| match error {
                Error::Caused(cause) => Failure::Caused(cause),
                other => Failure::Message(other.to_string()),
            });
        }
    }

    /// Sets `count` 32-bit words to `value`.
    pub fn fill(&mut self, address: Address, value: u32, count: usize) {
        let result = self.stream().and_then(|stream| stream.set_words(address, value, count));
        self.note(result);
    }

    pub fn launch<A: Pod>(
        &mut self,
        kernel: Kernel<A>,
        grid: [usize; 3],
        shared_bytes: usize,
        arguments: &A,
    ) {
        let function = self.card.function(kernel);
        // SAFETY: the kernel's type says what it takes.
        let result = self.stream().and_then(|stream| unsafe {
            stream.launch(function, grid, kernel.threads, shared_bytes, arguments)
        });
        self.note(result);
    }
}
