//! The rules. Each checks one thing, so that one fault fails one rule.

use jiff::Timestamp;
use lifecycle_core::{
    names,
    text::{first_few, one_line},
};

use super::{
    Outcome, Report, Rule,
    caller::{Caller, new_uid},
};
use crate::{
    CreateRequest, Error, Instance, InstanceRef, InstanceState, InstanceType, ProviderInfo,
    checked, validate,
};

/// Why a rule did not pass.
enum NotPassed {
    Broken(String),
    Unchecked(String),
}

impl From<String> for NotPassed {
    fn from(how: String) -> Self {
        Self::Broken(how)
    }
}

fn ensure(holds: bool, otherwise: impl Into<String>) -> Result<(), NotPassed> {
    if holds { Ok(()) } else { Err(NotPassed::Broken(otherwise.into())) }
}

fn failed(call: &str) -> impl Fn(Error) -> NotPassed {
    move |error| NotPassed::Broken(format!("{call} failed: {error}"))
}

/// An instance that the rules work on.
#[derive(Clone)]
struct TestInstance {
    request: CreateRequest,
    made: Instance,
}

impl TestInstance {
    fn uid(&self) -> &str {
        &self.request.claim.meta.uid
    }

    /// The instance that was asked for, from the offering that the provider chose if it had a choice.
    fn expected(&self) -> Instance {
        let (mut request, made) = (self.request.clone(), &self.made);
        if self.request.offerings().any(|it| *it == made.offering()) {
            request.offering = made.offering();
        }
        request.instance(&made.provider_id)
    }

    fn both_ids(&self, caller: &Caller) -> InstanceRef {
        caller.name(Some(&self.made.provider_id), Some(self.uid()))
    }
}

struct Run {
    caller: Caller,
    can_create: bool,
    subject: Option<TestInstance>,
    /// The claim UID of the second instance.
    second: Option<String>,
    warnings: Vec<String>,
}

pub(super) async fn check_all(caller: Caller) -> Report {
    let mut run =
        Run { caller, can_create: false, subject: None, second: None, warnings: Vec::new() };
    let mut report = Report::default();
    for rule in Rule::ALL {
        let result = if run.caller.is_stopped() { None } else { Some(run.check(rule).await) };
        let outcome = match result.filter(|result| result.is_ok() || !run.caller.is_stopped()) {
            Some(Ok(())) => Outcome::Passed,
            Some(Err(NotPassed::Broken(how))) => Outcome::Failed(one_line(&how, 1200)),
            Some(Err(NotPassed::Unchecked(why))) => Outcome::Skipped(one_line(&why, 1200)),
            None => Outcome::Skipped("the run was stopped".into()),
        };
        report.outcomes.push((rule, outcome));
    }
    report.left_behind = run.caller.clean_up().await;
    report.warnings = run.warnings;
    report
}

impl Run {
    async fn check(&mut self, rule: Rule) -> Result<(), NotPassed> {
        match rule {
            Rule::Info => Ok(validate::info(&self.caller.info)?),
            Rule::InstanceTypes => self.instance_types().await,
            Rule::Create => self.create().await,
            Rule::Idempotence => self.idempotence().await,
            Rule::GetAndList => self.get_and_list().await,
            Rule::OtherClaims => self.leaves_alone(|it| it.claim_uid = Some(new_uid())).await,
            Rule::OtherClusters => self.leaves_alone(|it| it.cluster_id = new_uid()).await,
            Rule::TypedErrors => self.typed_errors().await,
            Rule::Delete => self.delete().await,
        }
    }

    async fn launch(&mut self) -> Result<TestInstance, NotPassed> {
        if !self.can_create {
            return Err(NotPassed::Unchecked("no instance could be made".into()));
        }
        let launched = self.caller.launch(1).await;
        self.can_create = launched.is_ok();
        let (request, mut made) = launched.map_err(failed("create"))?;
        Ok(self
            .subject
            .insert(TestInstance { request, made: made.pop().unwrap_or_default() })
            .clone())
    }

    /// The instance of the earlier rules, or a new one if they may have lost it.
    async fn subject(&mut self) -> Result<TestInstance, NotPassed> {
        match self.subject.clone() {
            Some(subject) => Ok(subject),
            None => self.launch().await.map_err(
                |(NotPassed::Broken(why) | NotPassed::Unchecked(why))| NotPassed::Unchecked(why),
            ),
        }
    }

    async fn instance_types(&mut self) -> Result<(), NotPassed> {
        let catalogue = self.caller.instance_types().await.map_err(failed("instance types"))?;
        self.can_create = catalogue.choices().any(|choice| choice.offering.is_in_stock());
        self.warnings = missing_fields(catalogue.types());
        if let Some((name, problem)) = catalogue.rejected().first() {
            return Err(format!("instance type {name:?}: {problem}").into());
        }
        validate::instance_types(catalogue.types())?;
        ensure(self.can_create, "no offering is available")?;
        let needs = ["cpu", "memory"];
        let mut pairs = catalogue.types().iter().flat_map(|it| needs.map(|need| (it, need)));
        match pairs.find(|(it, need)| it.capacity.amount(need).is_zero()) {
            Some((it, need)) => Err(format!("the capacity of {:?} has no {need}", it.name).into()),
            None => Ok(()),
        }
    }

    async fn create(&mut self) -> Result<(), NotPassed> {
        let subject = self.launch().await?;
        let made = &subject.made;
        let (id, info) = (&made.provider_id, &self.caller.info);
        let prefix = &info.provider_id_prefix;
        ensure(id.starts_with(prefix), format!("the provider ID {id:?} lacks {prefix:?}"))?;
        ensure(made.state != InstanceState::Terminating, "the new instance is terminating")?;
        is_valid("create", made, info)?;
        agree("create", made, &subject.expected())
    }

    async fn idempotence(&mut self) -> Result<(), NotPassed> {
        let TestInstance { mut request, made } = self.subject().await?;
        let caller = &self.caller;
        if !caller.info.idempotent {
            // Joiner repeats a create that is not idempotent only after the first has had time to
            // appear.
            let wait = caller.wait();
            while caller.get(&request.earlier_instance()).await.is_err() && wait.again().await {}
            request.previous_attempt = Some(Timestamp::now());
        }
        let (first, again) = (made.provider_id, caller.create(&request).await);
        let again = again.map_err(failed("a second create"))?.provider_id;
        if again != first {
            // The claim's UID now matches two instances, so later rules cannot use it.
            self.subject = None;
            return Err(format!("a second create made {again:?} beside {first:?}").into());
        }
        let listed = caller.listed(&request.claim.meta.uid).await.unwrap_or_default();
        ensure(listed.len() < 2, "a second create answered with the first, but made another")?;

        let (second, made) = match caller.launch(1 + usize::from(caller.info.idempotent)).await {
            Err(error) if error.is_shortage() => return Ok(()),
            result => result.map_err(failed("create for a second claim"))?,
        };
        let listed = caller.listed(&second.claim.meta.uid).await.unwrap_or_default();
        let is_one = made.windows(2).all(|two| two[0].provider_id == two[1].provider_id);
        ensure(is_one && listed.len() < 2, "it says idempotent, but two creates at once made two")?;
        ensure(made.iter().all(|it| it.provider_id != first), "two claims got one instance")?;
        self.second = Some(second.claim.meta.uid);
        Ok(())
    }

    async fn get_and_list(&mut self) -> Result<(), NotPassed> {
        let (subject, caller) = (self.subject().await?, &self.caller);
        let (id, uid) = (subject.made.provider_id.as_str(), subject.uid());
        let expected = subject.expected();
        // Compare with create's reply, since the create rule reports where that differs from the
        // request.
        let agrees = |call, found: &Instance| {
            // The create rule reports a fault that create's reply has too.
            if is_valid("create", &subject.made, &caller.info).is_ok() {
                is_valid(call, found, &caller.info)?;
            }
            agree(call, found, &expected).or_else(|_| agree(call, found, &subject.made))
        };
        let wait = caller.wait();
        for (call, wanted) in [
            ("get by both IDs", subject.both_ids(caller)),
            ("get by provider ID", caller.name(Some(id), None)),
            ("get by claim UID", caller.name(None, Some(uid))),
        ] {
            let found = loop {
                match caller.get(&wanted).await {
                    Err(Error::NotFound) if wait.again().await => {}
                    result => break result.map_err(failed(call))?,
                }
            };
            agrees(call, &found)?;
        }
        loop {
            match caller.listed(uid).await.map_err(failed("list"))?.first() {
                Some(found) => return agrees("list", found),
                None => ensure(wait.again().await, format!("list never showed {id:?}"))?,
            }
        }
    }

    async fn leaves_alone(&mut self, disguise: impl Fn(&mut InstanceRef)) -> Result<(), NotPassed> {
        let (subject, caller) = (self.subject().await?, &self.caller);
        self.subject = None;
        let own = subject.both_ids(caller);
        for mut foreign_ref in [own.clone(), subject.request.earlier_instance()] {
            disguise(&mut foreign_ref);
            ensure(caller.get(&foreign_ref).await.is_err(), "get answered with it")?;
            let answer = caller.delete(&foreign_ref).await;
            let is_gone = match caller.get(&own).await {
                Ok(it) => it.state == InstanceState::Terminating,
                Err(error) => matches!(error, Error::NotFound),
            };
            ensure(!is_gone, "delete deleted it")?;
            ensure(answer.is_err(), "delete answered with success, not with not found")?;
        }
        self.subject = Some(subject);
        Ok(())
    }

    async fn typed_errors(&mut self) -> Result<(), NotPassed> {
        let caller = &self.caller;
        // No ID here can name a real machine, even if the provider drops its checks.
        let foreign = format!("{}://{}", new_uid(), new_uid());
        let is_foreign = !caller.info.provider_id_prefix.is_empty();
        let cases = [
            Some(("an unknown claim UID", caller.name(None, Some(&new_uid())), true)),
            is_foreign.then(|| ("another provider's ID", caller.name(Some(&foreign), None), false)),
        ];
        for (what, wanted, is_not_found) in cases.into_iter().flatten() {
            let got = caller.get(&wanted).await.map(drop);
            // Try get before delete: whatever a provider finds here is not the suite's to delete.
            ensure(got.is_err(), format!("get of {what} found an instance"))?;
            for (call, answer) in [("get", got), ("delete", caller.delete(&wanted).await)] {
                let answer = match (answer, is_not_found) {
                    (Err(Error::NotFound), true) | (Err(Error::Other(_)), false) => continue,
                    (Err(error), _) => error.to_string(),
                    (Ok(()), _) => "success".into(),
                };
                let right = if is_not_found { "not found" } else { "an untyped error" };
                return Err(format!("{call} of {what} must be {right}, but was: {answer}").into());
            }
        }
        Ok(())
    }

    async fn delete(&mut self) -> Result<(), NotPassed> {
        let (subject, caller) = (self.subject().await?, &self.caller);
        let by_uid = self.second.as_deref().map(|uid| caller.name(None, Some(uid)));
        for wanted in [Some(subject.both_ids(caller)), by_uid].into_iter().flatten() {
            caller.delete_until_gone(&wanted, caller.wait()).await?;
            match caller.get(&wanted).await {
                Err(Error::NotFound) => {}
                Err(error) => return Err(failed("get after delete")(error)),
                Ok(_) => ensure(false, "delete answered not found, but get still finds it")?,
            }
            let (uid, wait) = (wanted.claim_uid.unwrap_or_default(), caller.wait());
            let is_alive = |it: &Instance| it.state != InstanceState::Terminating;
            while caller.listed(&uid).await.unwrap_or_default().iter().any(is_alive) {
                ensure(wait.again().await, "delete answered not found, but list still shows it")?;
            }
        }
        Ok(())
    }
}

/// One warning for each field that pods commonly need and that some of `types` lack.
fn missing_fields(types: &[InstanceType]) -> Vec<String> {
    let warn = |field: String, effect: &str, lacks: &dyn Fn(&InstanceType) -> bool| {
        let names: Vec<_> = types.iter().filter(|it| lacks(it)).map(|it| &it.name).collect();
        let warning = format!("{field} is missing from {}, so {effect}", first_few(&names, 3));
        (!names.is_empty()).then(|| one_line(&warning, 600))
    };
    let resources = [
        ("ephemeral-storage", "Joiner cannot tell whether a pod that requests it fits"),
        ("pods", "Joiner cannot tell how many pods fit"),
    ];
    let resources = resources.map(|(name, effect)| {
        warn(format!("the capacity {name}"), effect, &|it| it.capacity.amount(name).is_zero())
    });
    let labels = [names::ARCH, names::OS].map(|key| {
        let effect = "Joiner cannot tell whether a pod that selects it fits";
        warn(format!("the label {key}"), effect, &|it| {
            !it.labels.contains(key) && it.offerings.iter().any(|it| !it.labels.contains(key))
        })
    });
    resources.into_iter().chain(labels).flatten().collect()
}

fn is_valid(call: &str, instance: &Instance, info: &ProviderInfo) -> Result<(), NotPassed> {
    let Instance { problem, dropped, .. } = checked::reply::instance(info, instance.clone());
    match problem.into_iter().chain(dropped).next() {
        Some(problem) => {
            Err(format!("{call} gave an instance that is not valid: {problem}").into())
        }
        None => Ok(()),
    }
}

fn agree(call: &str, found: &Instance, expected: &Instance) -> Result<(), NotPassed> {
    let fields = |it: &Instance| {
        [
            ("provider ID", it.provider_id.clone()),
            ("cluster ID", it.cluster_id.clone().unwrap_or_default()),
            ("claim UID", it.claim_uid.clone().unwrap_or_default()),
            ("instance type", it.instance_type.clone()),
            ("zone", it.zone.clone()),
            ("capacity type", it.capacity_type.clone()),
            ("reservation ID", it.reservation_id.clone().unwrap_or_default()),
        ]
    };
    fields(found).into_iter().zip(fields(expected)).try_for_each(|((field, is), (_, should))| {
        ensure(is == should, format!("{call} gave the {field} {is:?}, not {should:?}"))
    })
}
