//! Remedies for what can go wrong with a model's file or its chat template.

use crate::error::FileCause;

const OTHER_TEMPLATE: &str = "--chat-template gives another template";

pub fn remedy(cause: &FileCause) -> String {
    match cause {
        FileCause::NotFound(_) => "check the path, or download a model with -hf USER/REPO".into(),
        FileCause::GitLfsPointer(_) => "run `git lfs pull`, or download it with `preheat pull`".into(),
        FileCause::Safetensors(_) => "pass its repository with -hf, or convert it to GGUF".into(),
        FileCause::HtmlPage(_) => "download from the file's /resolve/ link, or use `preheat pull`".into(),
        FileCause::NoTemplate => "--chat-template gives another".into(),
        FileCause::TemplateRuntime(_) => format!("check them and the tools ({OTHER_TEMPLATE})"),
        FileCause::TemplateTooManySteps { .. } | FileCause::TemplateOutputTooLarge { .. } => {
            format!("shorten the chat ({OTHER_TEMPLATE})")
        }
        FileCause::TemplateIgnoresTools
        | FileCause::UnknownTemplateName { .. }
        | FileCause::TemplateTooLarge { .. }
        | FileCause::TemplateSyntax(_)
        | FileCause::TemplateTimedOut { .. }
        | FileCause::TemplateCrashed { .. } => OTHER_TEMPLATE.into(),
    }
}
