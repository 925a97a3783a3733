//! Makes the instance profile of a class that names a role, and deletes those that are not in use.

use std::{collections::BTreeSet, time::Duration};

use cloudprovider::{Leader, digest::digest};
use lifecycle_api::{NodeClass, Stage, hash::fnv};
use lifecycle_core::names;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Classes, Problem, Spec, check::given, claims_of, keys, status::Status, unless_done};
use crate::client::{AwsError, Items, tag_list};

const LIFETIME: Duration = Duration::from_mins(15);
const NOT_FOUND: &str = "NoSuchEntity";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Profile {
    instance_profile_name: String,
    path: String,
    #[serde(default)]
    roles: Items<Role>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Role {
    role_name: String,
}

impl Profile {
    fn has(&self, role: &str) -> bool {
        self.roles.iter().any(|it| it.role_name.eq_ignore_ascii_case(role))
    }
}

#[derive(Deserialize)]
struct Reply {
    #[serde(rename = "GetInstanceProfileResult", alias = "ListInstanceProfilesResult")]
    result: Found,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Found {
    instance_profile: Option<Profile>,
    #[serde(default)]
    instance_profiles: Items<Profile>,
    marker: Option<String>,
}

/// The profiles that a class or an instance has, apart from the class with the UID `except`.
fn in_use(leader: &dyn Leader, except: &str) -> BTreeSet<String> {
    let (classes, claims) = (leader.classes(), leader.claims());
    let others = classes.iter().filter(|it| it.meta.uid != except);
    let of_classes = others
        .flat_map(|it| [it.spec.get("instanceProfile"), it.status.fields.get("instanceProfile")]);
    let of_claims = claims.iter().filter_map(|it| it.meta.annotations.get(keys::PROFILE));
    of_classes.filter_map(|it| it?.as_str()).chain(of_claims).map(Into::into).collect()
}

impl Classes {
    /// Where Karpenter keeps the profiles of the class with this UID, or of all classes.
    fn profile_path(&self, uid: &str) -> String {
        let cluster =
            format!("/karpenter/{}/{}/", self.client.region(), self.settings.cluster_name);
        if uid.is_empty() { cluster } else { format!("{cluster}{uid}/") }
    }

    async fn change(&self, action: &'static str, input: Value, done: &str) -> Result<(), AwsError> {
        unless_done(done, || self.client.iam(action, &input)).await
    }

    async fn get_profile(&self, name: &str) -> Result<Option<Profile>, AwsError> {
        let input = json!({"InstanceProfileName": name});
        match self.client.iam::<Reply>("GetInstanceProfile", &input).await {
            Err(error) if error.is(NOT_FOUND) => Ok(None),
            reply => Ok(reply?.result.instance_profile),
        }
    }

    async fn list_profiles(&self, path: &str) -> Result<Vec<Profile>, AwsError> {
        let (mut all, mut input) = (Vec::new(), json!({"PathPrefix": path}));
        loop {
            let found = self.client.iam::<Reply>("ListInstanceProfiles", &input).await?.result;
            // What is listed may be deleted, so the prefix is not left to the server alone.
            all.extend(found.instance_profiles.into_iter().filter(|it| it.path.starts_with(path)));
            match given(&found.marker).filter(|it| input["Marker"] != *it) {
                Some(marker) => input["Marker"] = marker.into(),
                None => return Ok(all),
            }
        }
    }

    async fn delete_profile(&self, profile: &Profile) -> Result<(), AwsError> {
        let name = &profile.instance_profile_name;
        self.profiles.clear();
        for role in &profile.roles.item {
            let input = json!({"InstanceProfileName": name, "RoleName": role.role_name});
            self.change("RemoveRoleFromInstanceProfile", input, NOT_FOUND).await?;
        }
        self.change("DeleteInstanceProfile", json!({"InstanceProfileName": name}), NOT_FOUND)
            .await?;
        tracing::info!(profile = name, "deleted an instance profile that is no longer used");
        Ok(())
    }

    /// Its name follows from the class and the role, so a crash never leaves a second one.
    async fn make_profile(
        &self,
        class: &NodeClass,
        spec: &Spec,
        role: &str,
    ) -> Result<String, Problem> {
        let (region, meta) = (self.client.region(), &class.meta);
        let unique = digest(&format!("{region}/{}/{}/{role}", meta.name, meta.uid));
        let name = format!("{}_{unique}", self.settings.cluster_name);
        let held = self.get_profile(&name).await?;
        if held.as_ref().is_some_and(|it| it.has(role)) {
            return Ok(name);
        }
        if held.as_ref().is_some_and(|it| !it.roles.is_empty()) {
            let message = format!("somebody has given the instance profile {name} another role");
            return Err(Problem::unusable("RoleNotUsable", message));
        }
        if held.is_none() {
            let mut tags = self.tags(&meta.name, spec);
            tags.insert(names::REGION.into(), region.into());
            let (path, tags) = (self.profile_path(&meta.uid), tag_list(tags));
            let input = json!({"InstanceProfileName": name, "Path": path, "Tags": tags});
            self.change("CreateInstanceProfile", input, "EntityAlreadyExists").await?;
        }
        let input = json!({"InstanceProfileName": name, "RoleName": role});
        // A profile holds one role, so the limit shows that a repeated request has added it.
        match self.change("AddRoleToInstanceProfile", input, "LimitExceeded").await {
            Ok(()) => Ok(name),
            Err(error) if error.is(NOT_FOUND) || error.is("AccessDenied") => {
                let message = format!("the role {role} cannot be used: {error}");
                Err(Problem::unusable("RoleNotUsable", message))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The profile of the class's new instances. The one in its status stays while it has the role.
    pub(super) async fn profile(&self, class: &NodeClass, spec: &Spec) -> Result<String, Problem> {
        // IAM takes a role's name without its path.
        let Some(role) = given(&spec.role).and_then(|it| it.rsplit('/').next()) else {
            return Ok(spec.instance_profile.clone().unwrap_or_default());
        };
        let load = async {
            if let Some(name) = Status::of(class).instance_profile.filter(|it| !it.is_empty())
                && self.get_profile(&name).await?.is_some_and(|it| it.has(role))
            {
                return Ok((name, LIFETIME));
            }
            Ok((self.make_profile(class, spec, role).await?, LIFETIME))
        };
        self.profiles.get(&[&class.meta.name, &class.meta.uid, role].map(Into::into), load).await
    }

    /// Deletes the profiles of a class that has no claim left.
    pub(super) async fn delete_profiles_of(
        &self,
        class: &NodeClass,
        leader: &dyn Leader,
    ) -> Result<(), AwsError> {
        if self.settings.isolated_vpc || class.meta.uid.is_empty() {
            return Ok(());
        }
        let has_role = class.spec.get("role").is_some();
        let mut own = match self.list_profiles(&self.profile_path(&class.meta.uid)).await {
            // Whoever brings their own profiles need not grant any rights in IAM.
            Err(error) if error.is("AccessDenied") && !has_role => return Ok(()),
            listed => listed?,
        };
        // Karpenter's earlier releases gave it this name, and no path.
        let unique = fnv(self.client.region().bytes().chain(class.meta.name.bytes()));
        let earlier = format!("{}_{unique}", self.settings.cluster_name);
        if has_role {
            own.extend(self.get_profile(&earlier).await?);
        }
        let used = in_use(leader, &class.meta.uid);
        own.retain(|it| !used.contains(&it.instance_profile_name));
        for profile in &own {
            self.delete_profile(profile).await?;
        }
        Ok(())
    }

    /// Deletes the profiles that are not in use, and were not at the last call either. `unused`
    /// remembers them, because a new profile is not in any status yet.
    pub(super) async fn delete_unused_profiles(
        &self,
        leader: &dyn Leader,
        unused: &mut BTreeSet<String>,
    ) -> Result<(), AwsError> {
        let classes = leader.classes();
        if self.settings.isolated_vpc || classes.iter().all(|it| it.spec.get("role").is_none()) {
            return Ok(());
        }
        let mut profiles = self.list_profiles(&self.profile_path("")).await?;
        let (used, claims) = (in_use(leader, ""), leader.claims());
        profiles.retain(|it| !used.contains(&it.instance_profile_name));
        for class in &classes {
            // A claim that does not name its profile may have any of its class.
            let mut launched =
                claims_of(&claims, class).filter(|it| it.has_reached(Stage::Launched));
            if launched.any(|it| !it.meta.annotations.contains(keys::PROFILE)) {
                profiles.retain(|it| it.path != self.profile_path(&class.meta.uid));
            }
        }
        let names = profiles.iter().map(|it| it.instance_profile_name.clone()).collect();
        let before = std::mem::replace(unused, names);
        profiles.retain(|it| before.contains(&it.instance_profile_name));
        for profile in &profiles {
            self.delete_profile(profile).await?;
        }
        Ok(())
    }
}
