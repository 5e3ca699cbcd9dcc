// A program's command line as JSON, from which deploy/manuals makes the man
// pages and the shells' completions.

#ifndef GPUMEMD_PROTO_COMMAND_DESCRIPTION_H_
#define GPUMEMD_PROTO_COMMAND_DESCRIPTION_H_

#include <CLI/CLI.hpp>
#include <string>

#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"

namespace gpumemd {

inline void DescribeOption(const CLI::Option& option,
                           google::protobuf::Struct& into) {
  auto& fields = *into.mutable_fields();
  auto& names = *fields["names"].mutable_list_value();
  if (option.get_positional()) {
    names.add_values()->set_string_value(option.get_name(/*positional=*/true));
  }
  for (const std::string& name : option.get_snames()) {
    names.add_values()->set_string_value("-" + name);
  }
  for (const std::string& name : option.get_lnames()) {
    names.add_values()->set_string_value("--" + name);
  }
  const bool is_flag = option.get_items_expected_max() == 0;
  fields["help"].set_string_value(option.get_description());
  fields["type"].set_string_value(is_flag ? "" : option.get_type_name());
  fields["default"].set_string_value(is_flag ? "" : option.get_default_str());
  fields["required"].set_bool_value(option.get_required());
  fields["repeats"].set_bool_value(option.get_expected_max() > 1);
}

// Leaves out what --help hides, which is whatever has no group.
inline void DescribeCommand(const CLI::App& command,
                            google::protobuf::Struct& into) {
  const auto shown = [](const auto* each) {
    return !each->get_group().empty();
  };
  auto& fields = *into.mutable_fields();
  fields["name"].set_string_value(command.get_name());
  fields["help"].set_string_value(command.get_description());
  fields["forwards"].set_bool_value(command.get_prefix_command());
  auto& options = *fields["options"].mutable_list_value();
  auto& positionals = *fields["positionals"].mutable_list_value();
  auto& commands = *fields["commands"].mutable_list_value();
  for (const CLI::Option* option : command.get_options(shown)) {
    auto& list = option->get_positional() ? positionals : options;
    DescribeOption(*option, *list.add_values()->mutable_struct_value());
  }
  for (const CLI::App* each : command.get_subcommands(shown)) {
    DescribeCommand(*each, *commands.add_values()->mutable_struct_value());
  }
}

// Adds the hidden flag --describe-commands. Like --version, it ends the parse
// with a CLI::Success, whose text App::exit prints.
inline void AddDescriptionFlag(CLI::App& app) {
  const auto describe = [&app] {
    google::protobuf::Struct description;
    DescribeCommand(app, description);
    std::string json;
    if (!google::protobuf::util::MessageToJsonString(description, &json).ok()) {
      throw CLI::ValidationError("cannot write the commands as JSON");
    }
    throw CLI::CallForVersion(json, 0);
  };
  app.add_flag_callback("--describe-commands", describe)->group("");
}

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_COMMAND_DESCRIPTION_H_
