//! Finds the fastest `@autotune` configuration of a kernel that gives the right values.

mod rig;
mod values;
mod verdicts;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use phobos_ir::device::{Device, Function, Launch, Region};
use phobos_ir::{Argument, Contract, ParameterKind, Request};
use serde_json::{Value, json};

use self::rig::Rig;
use self::values::Expected;
use crate::cache::Key;
use crate::{Compiler, Error, parallel};

/// Every configuration gets a few timed runs, and the best of them the rounds of the final.
const HEAT_ROUNDS: usize = 3;
const FINALISTS: usize = 4;
const FINAL_ROUNDS: usize = 30;

type Result<T> = std::result::Result<T, Error>;

/// A value for each tuned constant. It displays as `BM=128 BN=64`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Configuration(Vec<(String, String)>);

impl Configuration {
    /// The request with these constants set.
    pub fn apply(&self, request: &Request) -> Request {
        self.0.iter().fold(request.clone(), |request, (name, value)| request.set(name, value))
    }
}

impl fmt::Display for Configuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.pad(&settings.join(" "))
    }
}

/// What became of a configuration. Times are medians.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// Its time in the final.
    Finalist(Duration),
    /// Its time in a few runs, which was not among the best.
    Slower(Duration),
    /// How its values differ, or how it failed while running.
    Wrong(String),
    /// Why it does not compile, load, or accept the arguments.
    Unfit(String),
}

/// What a [`Tuner`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The best configuration.
    pub winner: Configuration,
    /// Every configuration, the best first.
    pub trials: Vec<(Configuration, Outcome)>,
}

/// Tunes one kernel on one device. Constants that the request sets stay as they are.
///
/// ```no_run
/// # use phobos_codegen::{Compiler, Tuner};
/// # fn example<D: phobos_ir::device::Device>(device: &D, arguments: &[phobos_ir::Argument]) -> Result<(), phobos_codegen::Error> {
/// let (compiler, request) = (Compiler::new(), phobos_ir::Request::file("saxpy.ph"));
/// let tuner = Tuner::new(&compiler, device, &request);
/// let winner = match tuner.recall(arguments)? {
///     Some(winner) => winner,
///     None => tuner.tune(&device.stream()?, arguments, |_, _| ())?.winner,
/// };
/// let function = device.load(&compiler.compile_for(&winner.apply(&request), device.info())?)?;
/// # Ok(())
/// # }
/// ```
pub struct Tuner<'a, D> {
    compiler: &'a Compiler,
    device: &'a D,
    request: &'a Request,
    grid: Option<[u32; 3]>,
    expected: BTreeMap<&'a str, &'a [u8]>,
    tolerance: f64,
}

impl<'a, D: Device> Tuner<'a, D> {
    /// A tuner with the default settings.
    pub fn new(compiler: &'a Compiler, device: &'a D, request: &'a Request) -> Self {
        Self { compiler, device, request, grid: None, expected: BTreeMap::new(), tolerance: 1e-2 }
    }

    /// The grid of every configuration, for a kernel that states none.
    #[must_use]
    pub fn grid(mut self, grid: [u32; 3]) -> Self {
        self.grid = Some(grid);
        self
    }

    /// What a tensor must hold after a run. Only such tensors are then checked. With none, every tensor that
    /// the kernel writes is compared with that of the first configuration that runs.
    #[must_use]
    pub fn expect(mut self, parameter: &'a str, contents: &'a [u8]) -> Self {
        self.expected.insert(parameter, contents);
        self
    }

    /// How far a float may be off, as a share of its own size plus that of a typical element of its tensor.
    /// The default, 0.01, allows for bf16's rounding.
    #[must_use]
    pub fn tolerance(mut self, share: f64) -> Self {
        self.tolerance = share;
        self
    }

    /// The contract of the first configuration that compiles, which tells what arguments to make.
    pub fn contract(&self) -> Result<Contract> {
        let compile = |request: &Request| self.compiler.compile_for(request, self.device.info());
        let code = compile(self.request).or_else(|error| {
            let others = self.configurations().unwrap_or_default().into_iter().skip(1);
            others.map(|other| compile(&other.apply(self.request))).find_map(Result::ok).ok_or(error)
        })?;
        Ok(code.contract().clone())
    }

    /// The winner of the last tuning of this kernel with these shapes on this kind of card.
    pub fn recall(&self, arguments: &[Argument]) -> Result<Option<Configuration>> {
        let settings = |body: String| {
            serde_json::from_value(serde_json::from_str::<Value>(&body).ok()?["winner"].take()).ok()
        };
        Ok(self.compiler.cache.find_winner(&self.key(arguments)?).and_then(settings).map(Configuration))
    }

    /// Checks and times every configuration, and remembers the winner in the compiler's cache.
    ///
    /// Each run starts from the tensors' present contents, and they are left with those. That takes a copy of
    /// each tensor that the kernel writes. `progress` gets the number of steps that are done, and their total.
    pub fn tune(
        &self,
        stream: &D::Stream,
        arguments: &[Argument],
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Tuning> {
        let (key, configurations) = (self.key(arguments)?, self.configurations()?);
        let steps = 2 * configurations.len();
        let prepare = |configuration: &Configuration| -> Result<Launch<D::Function>> {
            let code = self.compiler.compile_for(&configuration.apply(self.request), self.device.info())?;
            Ok(Launch::new(&self.device.load(&code)?, arguments, self.grid)?)
        };
        let launches =
            parallel::map(&configurations, |each| Ok(prepare(each)), |done, _| progress(done, steps))?;
        let contracts: Vec<_> =
            launches.iter().flatten().map(|launch| launch.function().contract()).collect();
        let Some(&contract) = contracts.first() else {
            // What stops them all stops the default.
            return Err(launches
                .into_iter()
                .find_map(Result::err)
                .unwrap_or(Error::Tuning("no configurations".into())));
        };

        let hides_writes =
            |it: &&phobos_ir::Parameter| matches!(it.kind, ParameterKind::Table { written: true, .. });
        if let Some(table) = contracts.iter().flat_map(|contract| &contract.parameters).find(hides_writes) {
            let cause =
                format!("what is written through the table `{}` cannot be checked or restored", table.name);
            return Err(Error::Tuning(cause));
        }
        let written = written_tensors(&contracts, arguments);
        let rig = Rig::new(self.device, stream, written.iter().map(|&(_, region)| region))?;
        let mut judge = self.judge(contract, arguments, &written)?;
        let mut outcomes = Vec::new();
        for (configuration, launch) in configurations.iter().zip(&launches) {
            outcomes.push(match launch {
                Ok(launch) => judge.heat(&rig, launch).or_else(|fault| match rig.restore() {
                    Ok(()) => Ok(Outcome::Wrong(fault.to_string())),
                    // On a card, a fault ruins the context.
                    Err(_) => Err(Error::Tuning(format!(
                        "kernel `{}` with {configuration}: {fault}",
                        contract.name
                    ))),
                })?,
                Err(cause) => Outcome::Unfit(cause.to_string()),
            });
            progress(configurations.len() + outcomes.len(), steps);
        }

        let mut order: Vec<usize> = (0..outcomes.len()).collect();
        order.sort_by_key(|&at| rank(&outcomes[at]));
        order.retain(|&at| matches!(outcomes[at], Outcome::Slower(_)));
        order.truncate(FINALISTS);
        let finalists: Vec<_> = order.iter().flat_map(|&at| &launches[at]).collect();
        let times = rig.race(&finalists, FINAL_ROUNDS);
        rig.restore()?;
        order.into_iter().zip(times?).for_each(|(at, time)| outcomes[at] = Outcome::Finalist(time));

        let mut trials: Vec<_> = configurations.into_iter().zip(outcomes).collect();
        trials.sort_by_key(|(_, outcome)| rank(outcome));
        let (winner, outcome) = trials[0].clone();
        if let Outcome::Wrong(how) = outcome {
            let name = &contract.name;
            return Err(Error::Tuning(format!(
                "no configuration of kernel `{name}` is right; with {winner}, {how}"
            )));
        }
        self.compiler.cache.store(&key, &json!({ "name": contract.name, "winner": winner.0 }).to_string());
        Ok(Tuning { winner, trials })
    }

    fn configurations(&self) -> Result<Vec<Configuration>> {
        let all = self.request.load()?.configurations(self.device.info().chip)?;
        Ok(all.into_iter().map(Configuration).collect())
    }

    fn key(&self, arguments: &[Argument]) -> Result<Key> {
        let (card, shapes) = (self.device.info(), arguments.iter().map(Argument::shape).collect::<Vec<_>>());
        let place = json!([card.name, card.multiprocessors, shapes, self.grid]);
        Ok(Key::winner(&format!("{place}\0{}", self.request.load()?.identity()), card.chip))
    }

    fn judge(
        &self,
        contract: &'a Contract,
        arguments: &[Argument],
        written: &[(usize, Region)],
    ) -> Result<Judge<'a>> {
        let check = |index: usize, region, expected| Check {
            parameter: &contract.parameters[index],
            region,
            expected,
        };
        let given = self.expected.iter().map(|(&name, &contents)| {
            let refuse =
                |cause: String| Error::Tuning(format!("cannot tune kernel `{}`: {cause}", contract.name));
            let index = contract.parameters.iter().position(|parameter| parameter.name == name);
            let (index, region) = (index.and_then(|index| Some((index, arguments[index].footprint()?))))
                .ok_or_else(|| refuse(format!("it has no tensor `{name}`")))?;
            if region.bytes() != contents.len() {
                return Err(refuse(format!(
                    "`{name}` has {} bytes, and {} are expected",
                    region.bytes(),
                    contents.len()
                )));
            }
            Ok(check(index, region, Some(Expected::new(contents, contract.parameters[index].element))))
        });
        let checks = match self.expected.is_empty() {
            true => written.iter().map(|&(index, region)| check(index, region, None)).collect(),
            false => given.collect::<Result<_>>()?,
        };
        Ok(Judge { checks, tolerance: self.tolerance, actual: Vec::new() })
    }
}

/// The place and the memory of each tensor that any configuration writes.
fn written_tensors(contracts: &[&Contract], arguments: &[Argument]) -> Vec<(usize, Region)> {
    let writes = |contract: &Contract, index: usize| {
        matches!(contract.parameters[index].kind, ParameterKind::Tensor { written: true, .. })
    };
    let tensors =
        arguments.iter().enumerate().filter_map(|(index, argument)| Some((index, argument.footprint()?)));
    tensors.filter(|&(index, _)| contracts.iter().any(|contract| writes(contract, index))).collect()
}

fn rank(outcome: &Outcome) -> (u8, Duration) {
    match *outcome {
        Outcome::Finalist(time) => (0, time),
        Outcome::Slower(time) => (1, time),
        Outcome::Wrong(_) => (2, Duration::ZERO),
        Outcome::Unfit(_) => (3, Duration::ZERO),
    }
}

struct Check<'a> {
    parameter: &'a phobos_ir::Parameter,
    region: Region,
    /// `None` until the first run has set it.
    expected: Option<Expected<'a>>,
}

struct Judge<'a> {
    checks: Vec<Check<'a>>,
    tolerance: f64,
    actual: Vec<u8>,
}

impl Judge<'_> {
    /// Checks a launch's values, and times it if they are right.
    fn heat<D: Device>(&mut self, rig: &Rig<'_, D>, launch: &Launch<D::Function>) -> Result<Outcome> {
        rig.run(launch)?;
        for Check { parameter, region, expected } in &mut self.checks {
            rig.read(*region, &mut self.actual)?;
            let expected =
                expected.get_or_insert_with(|| Expected::new(self.actual.clone(), parameter.element));
            if let Some(difference) = expected.difference(&self.actual, self.tolerance) {
                return Ok(Outcome::Wrong(format!("in `{}`, {difference}", parameter.name)));
            }
        }
        Ok(Outcome::Slower(rig.race(&[launch], HEAT_ROUNDS)?[0]))
    }
}
