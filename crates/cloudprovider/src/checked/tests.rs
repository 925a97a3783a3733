use lifecycle_api::Node;
use lifecycle_core::Quantity;

use super::*;
use crate::{
    HookOutcome, InstanceState,
    fake::{Fake, Method},
    testing::{assert_untyped, request},
};

fn checked() -> (Fake, Checked) {
    let cloud = Fake::new();
    (cloud.clone(), Checked::new(Arc::new(cloud)).unwrap())
}

fn instance(change: impl FnOnce(&mut Instance)) -> Instance {
    let mut instance = request().instance("fake://1");
    change(&mut instance);
    instance
}

/// Answers every create and get with one instance, and panics in what is optional.
struct Careless(Instance);

#[async_trait]
impl CloudProvider for Careless {
    fn info(&self) -> ProviderInfo {
        Fake::new().info()
    }

    async fn instance_types(&self, _: &LaunchContext) -> Result<Catalogue, Error> {
        Ok(Catalogue::default())
    }

    async fn create(&self, _: &CreateRequest) -> Result<Instance, Error> {
        Ok(self.0.clone())
    }

    async fn get(&self, _: &InstanceRef) -> Result<Instance, Error> {
        Ok(self.0.clone())
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        Ok(vec![self.0.clone()])
    }

    async fn delete(&self, _: &InstanceRef) -> Result<(), Error> {
        Ok(())
    }

    fn launch_annotations(&self, context: &LaunchContext) -> Labels {
        assert!(!context.cluster_id.is_empty(), "no cluster");
        self.0.annotations.clone()
    }

    fn node_groups(&self) -> Option<&dyn NodeGroups> {
        panic!("no groups yet")
    }
}

fn careless(change: impl FnOnce(&mut Instance)) -> Checked {
    Checked::new(Arc::new(Careless(instance(change)))).unwrap()
}

#[tokio::test]
async fn bad_labels_annotations_and_amounts_are_dropped_and_hide_nothing() {
    let good = |it: &mut Instance| {
        it.labels.set("team", "a");
        it.annotations.set("Example.com/note", "any text");
        it.capacity.set("cpu", Quantity::whole(1));
    };
    let cloud = careless(|it| {
        good(it);
        it.labels.set("owner", "A B");
        it.annotations.set("a b", "");
        it.annotations.set("large", "x".repeat(256 << 10));
        it.capacity.set("memory", Quantity::whole(-1));
        it.image_id = Some("x".repeat(2 << 20));
    });
    let (request, expected) = (request(), instance(good));
    assert_eq!(cloud.create(&request).await.unwrap(), expected);
    assert_eq!(cloud.get(&request.earlier_instance()).await.unwrap(), expected);
    assert_eq!(cloud.try_launch_annotations(&request.template).unwrap(), expected.annotations);
    assert_eq!(cloud.list("c").await.unwrap(), [expected]);
}

#[tokio::test]
async fn a_bad_required_field_is_named_and_the_instance_is_kept() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let changes: [(fn(&mut Instance), _); 4] = [
        (|it| it.provider_id = "aws:///1".into(), "providerID"),
        (|it| it.state = InstanceState::Unknown, "state"),
        (|it| it.zone = "eu west".into(), "zone"),
        (|it| it.instance_type = "x".repeat(64), "instanceType"),
    ];
    for (change, field) in changes {
        let cloud = careless(change);
        assert_untyped(cloud.create(&request()).await, &[field]);
        for _ in 0..2 {
            let listed = cloud.list("c").await.unwrap().pop().unwrap();
            assert!(listed.problem.unwrap().starts_with(field));
            assert!(!listed.zone.contains(' ') && listed.instance_type.len() < 64);
        }
        assert_eq!(cloud.logged.lock().len(), 2, "one line for create, and one for both lists");
    }
    careless(|_| ()).list("c").await.unwrap();
    let page = recorder.handle().render();
    assert!(page.contains(&format!(r#"{INVALID_REPLIES}{{method="List"}} 8"#)), "{page}");
}

#[tokio::test]
async fn only_another_claims_instance_under_the_provider_id_is_not_found() {
    let (request, wanted) = (request(), InstanceRef::new("c", Some("fake://1"), Some("u")));
    let reused = careless(|it| it.claim_uid = Some("other".into()));
    assert!(matches!(reused.get(&wanted).await, Err(Error::NotFound)));
    assert_untyped(reused.get(&request.earlier_instance()).await, &["claimUID"]);
    assert_untyped(reused.create(&request).await, &["claimUID"]);

    let renamed = careless(|it| it.cluster_id = Some("old".into()));
    assert_untyped(renamed.get(&wanted).await, &[r#""old", not "c""#, "--cluster-id=old"]);
    assert_untyped(renamed.create(&request).await, &["clusterID"]);

    let foreign = careless(|it| it.provider_id = "aws:///1".into());
    assert_untyped(foreign.get(&wanted).await, &["providerID"]);
    assert_untyped(foreign.get(&request.earlier_instance()).await, &["providerID"]);
}

#[tokio::test]
async fn a_bad_type_or_offering_is_rejected_and_the_rest_are_kept() {
    let ((fake, cloud), context) = (checked(), LaunchContext::default());
    let valid = cloud.instance_types(&context).await.unwrap().with_zone_keys(["example.com/zone"]);
    let mut types = [0, 0, 1, 1, 1].map(|at| valid.types()[at].clone());
    types[0].offerings[1].price = f64::NAN;
    // Offerings that differ in their labels may share a zone and a capacity type.
    types[0].offerings[2] = types[0].offerings[0].clone();
    types[0].offerings[2].labels.set("example.com/reservation", "1");
    types[2].labels.set("owner", "A B");
    types[3].name = "negative".into();
    types[3].capacity.set("cpu", Quantity::whole(-1));
    types[4].name = "free".into();
    types[4].offerings.truncate(1);
    types[4].offerings[0].price = -1.0;
    fake.set_catalogue(valid.with_types(types.to_vec()));

    let catalogue = cloud.instance_types(&context).await.unwrap();
    assert_eq!((catalogue.types().len(), catalogue.choices().count()), (1, 3));
    assert_eq!(catalogue.zone_keys(), valid.zone_keys());
    let expected = [
        ("small", "offerings[1]: price"),
        ("small", "same name"),
        ("large", "labels"),
        ("negative", "capacity"),
        ("free", "price"),
    ];
    assert_eq!(catalogue.rejected().len(), expected.len());
    for ((name, problem), (expected, field)) in catalogue.rejected().iter().zip(expected) {
        assert!(name == expected && problem.contains(field), "{name}: {problem}");
    }

    fake.set_catalogue(Catalogue::new(types[2..].to_vec()));
    assert_untyped(cloud.instance_types(&context).await, &["large", "labels"]);
}

#[tokio::test]
async fn a_panic_is_an_error_of_that_call_only() {
    let ((fake, cloud), request) = (checked(), request());
    let wanted = request.earlier_instance();
    let call = async |method| match method {
        Method::InstanceTypes => cloud.instance_types(&request.template).await.map(drop),
        Method::Create => cloud.create(&request).await.map(drop),
        Method::Get => cloud.get(&wanted).await.map(drop),
        Method::List => cloud.list("c").await.map(drop),
        Method::Drift => cloud.drift(&request.template, &request.claim).await.map(drop),
        Method::Delete => cloud.delete(&wanted).await,
        Method::Interruptions => cloud.interruptions("c").await.map(drop),
        Method::ReceiveInterruptions => cloud.receive_interruptions("c").await.map(drop),
        Method::AcknowledgeInterruption => cloud.acknowledge_interruption("1").await,
        Method::RunOnLeader => unreachable!("it needs a leader"),
    };
    use Method::*;
    let queue = [ReceiveInterruptions, AcknowledgeInterruption];
    for method in
        [InstanceTypes, Create, Get, List, Drift, Delete, Interruptions].into_iter().chain(queue)
    {
        fake.panic_on(method);
        assert_untyped(call(method).await, &["panicked", &format!("{method:?}")]);
        call(method).await.unwrap();
    }

    assert!(cloud.node_groups().is_none());
    let cloud = careless(|_| ());
    assert_untyped(cloud.try_launch_annotations(&LaunchContext::default()), &["no cluster"]);
    let group = cloud.node_groups().unwrap().group_of(&Node::default()).await;
    assert_untyped(group, &["no groups yet"]);
}

/// Labels the claim with the Node's name, and then panics if the Node has no provider ID.
struct Labeller;

#[async_trait]
impl RegistrationHook for Labeller {
    fn name(&self) -> &str {
        "labeller"
    }

    async fn run(&self, claim: &mut Claim, node: &Node) -> Result<HookOutcome, Error> {
        claim.meta.labels.set("node", node.meta.name.as_str());
        assert!(!node.provider_id.is_empty(), "no provider ID");
        Ok(HookOutcome::Done)
    }
}

#[tokio::test]
async fn a_hook_that_panics_or_sets_a_bad_label_fails_and_changes_nothing() {
    let hook = CheckedHook::new(Arc::new(Labeller));
    let (mut claim, mut node) = (request().claim, Node::default());
    assert_untyped(hook.run(&mut claim, &node).await, &["panicked", "no provider ID"]);
    (node.provider_id, node.meta.name) = ("fake://1".into(), "a b".into());
    assert_untyped(hook.run(&mut claim, &node).await, &["labels", "a b"]);
    assert!(claim.meta.labels.is_empty());
    node.meta.name = "a".into();
    assert_eq!(hook.run(&mut claim, &node).await.unwrap(), HookOutcome::Done);
    assert_eq!(claim.meta.labels.get("node"), Some("a"));
}

#[tokio::test]
async fn a_message_is_kept_without_its_foreign_notices() {
    let (cloud, checked) = checked();
    let notice = |id| Interruption::new(id, crate::InterruptionKind::Spot, Default::default());
    cloud.send(InterruptionMessage::new("1", vec![notice("other://1"), notice("fake://1")]));
    cloud.send(InterruptionMessage::new("2", vec![notice("other://2")]));
    let expected = [("1", vec![notice("fake://1")]), ("2", vec![])];
    let expected = expected.map(|(receipt, notices)| InterruptionMessage::new(receipt, notices));
    assert_eq!(checked.receive_interruptions("c").await.unwrap(), expected);
}

#[tokio::test]
async fn the_offerings_that_have_run_out_fit_into_an_annotation() {
    let (cloud, checked) = checked();
    let named = |name: String| crate::OfferingId::new(&name, "zone-a", "spot");
    let all = ["x".repeat(1 << 20)].into_iter().chain((0..10_000).map(|it| format!("{it:0130}")));
    cloud.fail(Method::Create, Error::SoldOut(all.map(named).collect(), "quota".into()));
    let Err(Error::SoldOut(kept, _)) = checked.create(&request()).await else { panic!() };
    let bytes = serde_json::json!(kept).to_string().len();
    assert!(!kept.is_empty() && bytes <= validate::MAX_ANNOTATION_BYTES, "{bytes}");
}
