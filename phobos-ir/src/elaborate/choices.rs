//! The configurations that a kernel's `@autotune` attributes offer.

use super::value::{Scope, Ty, Val};
use super::{Elaborator, Result};
use crate::ir::Type;
use crate::syntax::ast::{self, Argument};

const MAX_CONFIGURATIONS: usize = 4096;

/// Names and values, spelled as a request sets them.
pub type Configuration = Vec<(String, String)>;

impl<'p> Elaborator<'p, '_> {
    /// Every combination of the constants that are not set, the default first.
    pub(super) fn configurations(&mut self, kernel: &'p ast::Kernel) -> Result<Vec<Configuration>> {
        let tuners = kernel.attributes.iter().filter(|attribute| attribute.name.text == "autotune");
        // A constant's choices may depend on those before it, so each combination has its own scope.
        let mut all = vec![(Vec::new(), Scope::of_module(0))];
        for argument in tuners.flat_map(|attribute| &attribute.arguments) {
            all = self.at(argument.value.span, |this| this.extend_configurations(all, argument))?;
        }
        Ok(all.into_iter().map(|(configuration, _)| configuration).collect())
    }

    fn extend_configurations(
        &mut self,
        earlier: Vec<(Configuration, Scope<'p>)>,
        argument: &'p Argument,
    ) -> Result<Vec<(Configuration, Scope<'p>)>> {
        let mut all = Vec::new();
        for (configuration, mut scope) in earlier {
            let (Some(name), Val::Vec(listed)) = (&argument.name, self.eval(&argument.value, &scope)?) else {
                return self.fail("write @autotune(NAME in [first, ..])");
            };
            if let Some(value) = self.setting(&name.text) {
                scope.bind(&name.text, value);
                all.push((configuration, scope));
                continue;
            }
            for choice in expanded(&listed) {
                let text = match &choice {
                    Val::Int(value) => value.to_string(),
                    Val::Float(value) => format!("{value:?}"),
                    Val::Bool(value) => value.to_string(),
                    Val::Type(Ty::Run(Type { element, shape: None })) => element.to_string(),
                    _ => return self.fail("only numbers, bools and scalar types can be tuned"),
                };
                let (mut configuration, mut scope) = (configuration.clone(), scope.clone());
                configuration.push((name.text.clone(), text));
                scope.bind(&name.text, choice);
                all.push((configuration, scope));
                if all.len() > MAX_CONFIGURATIONS {
                    return self.fail(format!(
                        "there are over {MAX_CONFIGURATIONS} configurations to tune; set some of the constants"
                    ));
                }
            }
        }
        Ok(all)
    }
}

/// Two rising integers stand for the first, its doublings below the second, and the second.
fn expanded<'p>(listed: &[Val<'p>]) -> Vec<Val<'p>> {
    match *listed {
        [Val::Int(first), Val::Int(last)] if 0 < first && first < last => {
            let doublings = std::iter::successors(Some(first), |value| value.checked_mul(2));
            doublings.take_while(|&value| value < last).chain([last]).map(Val::Int).collect()
        }
        _ => listed.to_vec(),
    }
}
