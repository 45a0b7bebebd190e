//! The library's interface. Everything that is public here is released, so it may grow but not change.

mod answer;
mod error;
mod memory;
mod options;
mod request;

use std::path::Path;

pub use answer::{Answer, Event, Stream};
pub use error::{Error, Result};
pub use memory::{DevicePlan, LayerResidency, Plan, Residency, TierResidency};
pub use options::Options;
pub use request::{CancelToken, ChatMessage, Message, Request, Tool};

use crate::engine::sampling::{Chain, ModelSampling, Sampling};
use crate::engine::{Engine, Meter, Reach, Source, WarmupReport};
use crate::session::{Preprocessor, Session};

/// Makes chat templates run in a separate process, with limits on their time and memory.
///
/// A chat template is a program that comes with the model file. Without this call it runs in the caller's process. Its
/// steps and its output are then still limited, but a malicious one can exhaust the memory or the stack.
///
/// Call this first in `main`. To render a template, preheat then starts another copy of the running executable, in
/// which this function does the work and exits. So do not call it from a shared library or from a test harness.
pub fn isolate_templates() {
    crate::text::isolate_templates();
}

impl Sampling {
    /// Checks that each value has a meaning. A request is checked in the same way before it starts.
    ///
    /// # Errors
    ///
    /// [`Error::Input`], which names the first field that is out of range.
    pub fn validate(&self) -> Result<()> {
        Ok(self.check()?)
    }
}

/// A GGUF model with all the memory that it will need. It answers one request at a time.
pub struct Model {
    preprocessor: Preprocessor,
    session: Session,
    /// Whether the plan has room for enforcing schemas and tool calls.
    has_grammar_memory: bool,
    /// What a request without a sampling of its own gets.
    sampling: Sampling,
    chain: Chain,
}

impl Model {
    /// Plans the memory, reserves it and reads the dense weights. `path` may be any shard of a split model.
    ///
    /// # Errors
    ///
    /// A model that cannot run or does not fit is refused before any weight is read.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let settings = options.settings()?;
        let source = Source::open(path.as_ref())?;
        let plan = source.plan(&settings, false)?;
        let preprocessor = Preprocessor::new(&source, options.chat_template.as_deref())?;
        let ModelSampling { sampling, chain } = ModelSampling::read(&source.files.gguf.metadata);
        let sampling = chain.order.restrict(sampling);
        let session = Session::new(Engine::load(source, &settings, plan, &Meter::default())?);
        Ok(Self {
            preprocessor,
            session,
            has_grammar_memory: settings.grammar_bytes_per_token > 0,
            sampling,
            chain,
        })
    }

    /// Reads and runs every expert, or the hottest that fit. Without this, each is read when it is first used.
    pub fn warm(&mut self) -> Result<WarmupReport> {
        Ok(self.session.warm(Reach::Budget, &Meter::default())?)
    }

    /// The memory plan that the model was loaded with.
    pub fn plan(&self) -> Plan {
        Plan::describe(self.session.engine().plan())
    }

    /// The sampling that the model's file recommends, with [`Sampling::default`] for what it leaves out.
    ///
    /// A [`Request`] without a sampling of its own gets this. To change one value and keep the others, start from it.
    pub fn sampling(&self) -> Sampling {
        self.sampling
    }

    /// Where each expert is now, and how much it has been used lately.
    pub fn residency(&self) -> Residency {
        Residency::describe(self.session.engine().expert_map())
    }

    /// Starts to answer a request. The model computes on the calling thread, whenever the stream is asked for its next
    /// event. What the prompt shares with earlier ones is not computed again.
    ///
    /// # Errors
    ///
    /// [`Error::Input`] if the prompt does not fit the context, if the chat template refuses the messages, or if an
    /// option is invalid. The model stays usable.
    pub fn stream(&mut self, request: &Request) -> Result<Stream<'_>> {
        let mut session_request = request.to_session(self.sampling);
        if request.sampling.is_none() {
            session_request.options.chain = self.chain.clone();
        }
        if session_request.options.needs_grammar() && !self.has_grammar_memory {
            return Err(Error::Input(
                "the memory plan has no room for enforcing a schema or a tool call; \
                 load the model with Options::reserve_grammar"
                    .into(),
            ));
        }
        let prepared = self.preprocessor.prepare(session_request, self.session.context())?;
        Ok(Stream::new(self.session.stream(prepared, request.cancel.flag())))
    }

    /// Answers a request, and returns when the answer is complete or cancelled.
    ///
    /// # Errors
    ///
    /// Those of [`stream`](Self::stream), and any failure of the model while it answers.
    pub fn answer(&mut self, request: &Request) -> Result<Answer> {
        self.stream(request)?.finish(|_| ())
    }

    /// Answers a plain chat with up to `most_tokens`, and gives `on_text` each piece of the content as it comes. It is
    /// a shorthand for [`stream`](Self::stream).
    pub fn generate(
        &mut self,
        messages: &[Message],
        sampling: Sampling,
        most_tokens: usize,
        mut on_text: impl FnMut(&str),
    ) -> Result<Answer> {
        let request = Request {
            sampling: Some(sampling),
            max_tokens: Some(most_tokens),
            ..Request::new(messages.iter().copied())
        };
        self.stream(&request)?.finish(|event| {
            if let Event::Content(text) = event {
                on_text(&text);
            }
        })
    }
}
